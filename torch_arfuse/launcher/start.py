"""Starting the script. Imports no torch."""

import os
import sys
import tempfile
from pathlib import Path
from typing import Any, NoReturn

import msgspec


class Options(msgspec.Struct):
    """What the command line asks for. Its paths are absolute, since the script may move away."""

    config: dict[str, Any]
    """The fields of Config that were given."""
    save_plan: str | None
    save_report: str | None


def start(arguments: list[str], options: Options | None, environment: dict[str, str]) -> NoReturn:
    """Become ``python *arguments``, so that its status and its signals are the command's own.

    Without ``options``, nothing is added to it.
    """
    if options:
        path = [str(Path(__file__).with_name("startup")), environment.get("PYTHONPATH")]
        environment = environment | {
            "PYTHONPATH": os.pathsep.join(filter(None, path)),
            "ARFUSE_RUN_OPTIONS": msgspec.json.encode(options).decode(),
            "ARFUSE_RUN_PID": str(os.getpid()),
            "ARFUSE_RUN_FOLDER": tempfile.mkdtemp(prefix="arfuse-run-"),
        }
    os.execve(sys.executable, [sys.executable, *_interpreter_flags(), *arguments], environment)


def _interpreter_flags() -> list[str]:
    """Return the flags that this Python was started with, such as the ``-u`` of torchrun."""
    flags = sys.orig_argv[1 : -len(sys.argv)]
    if flags and flags[-1].startswith("-") and flags[-1].endswith("m"):  # -m, or -um
        flags[-1] = flags[-1][:-1]
    return [flag for flag in flags if flag != "-"]
