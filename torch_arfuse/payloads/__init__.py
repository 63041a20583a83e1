"""Payloads: what is sent of a gradient. They know autograd, and neither wiring nor bits."""

from .dense import Dense
from .payload import LAST, Payload, PayloadKind, Turn, Wrapped
from .rows import Tables

PAYLOADS: dict[str, type[PayloadKind]] = {"rows": Tables}
"""Those that a plan can name as a group's route. Any other group is dense."""

__all__ = ["LAST", "PAYLOADS", "Dense", "Payload", "PayloadKind", "Turn", "Wrapped"]
