"""Collectives on one chunk, of plain or packed values. They need nothing but a process group."""
