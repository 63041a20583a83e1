"""What people see."""

from .report import Report

__all__ = ["Report"]
