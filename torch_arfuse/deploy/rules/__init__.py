"""The built-in rules. Importing them registers them."""

from . import batch, layout, norms, pointwise, resampling, windows

__all__ = ["batch", "layout", "norms", "pointwise", "resampling", "windows"]
