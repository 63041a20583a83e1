"""Paths: the ways from rank to rank that a sum can take. They know nothing of parameters."""

from .flat import Flat
from .path import Path
from .trees import Trees
from .two_level import TwoLevel

PATHS: dict[str, type[Path]] = {"flat": Flat, "two-level": TwoLevel, "trees": Trees}

__all__ = ["PATHS", "Flat", "Path"]
