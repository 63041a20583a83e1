"""The rows payload: an embedding table sends only the rows that some rank has touched."""

from .tables import Tables

__all__ = ["Tables"]
