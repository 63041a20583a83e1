"""From wrapping to a settled plan: agree, probe, measure, plan, admit, try, settle."""

from .life import Extension, LifeCycle

__all__ = ["Extension", "LifeCycle"]
