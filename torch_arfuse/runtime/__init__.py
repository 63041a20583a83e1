"""Running a plan: the life cycle, the comm hook, the probe and the routes."""

from .fusion import Fusion

__all__ = ["Fusion"]
