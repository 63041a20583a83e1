"""The ``torch_arfuse`` logger."""

import logging
import sys

logger = logging.getLogger("torch_arfuse")
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def announce(level: int, message: str) -> None:
    """Log a line that users should see even if they have not set up logging."""
    if logger.hasHandlers():
        logger.log(level, "torch_arfuse: %s", message)
    elif logger.isEnabledFor(level):
        print(f"torch_arfuse: {message}", file=sys.stderr)


def one_line(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line:.200}"
