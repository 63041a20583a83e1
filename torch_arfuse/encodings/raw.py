"""The raw encoding: the values as they are."""

from .encoding import Encoding


class Raw(Encoding):
    """Scales the values in place, and lets the backend sum them."""
