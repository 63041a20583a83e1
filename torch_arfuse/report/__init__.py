"""What people see."""

from .report import Report
from .schedule import Schedule, Span

__all__ = ["Report", "Schedule", "Span"]
