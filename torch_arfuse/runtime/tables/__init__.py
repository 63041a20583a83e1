"""Embedding tables: which ones may send rows, and which rows a step has touched."""
