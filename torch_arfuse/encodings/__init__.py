"""Encodings: how a buffer of values is written on the link. They know nothing of ranks."""

from .cast import Cast
from .encoding import Chunk, Code, DamagedMessageError, Encoding, Outcome
from .packed import Packed
from .raw import Raw

ENCODINGS: dict[str, Encoding] = {"raw": Raw(), "packed": Packed()}
"""Those that a plan can name. ``Cast`` is put around any of them, if the user asks for it."""

__all__ = [
    "ENCODINGS",
    "Cast",
    "Chunk",
    "Code",
    "DamagedMessageError",
    "Encoding",
    "Outcome",
    "Packed",
]
