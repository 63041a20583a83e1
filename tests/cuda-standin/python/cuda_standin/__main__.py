"""Run a command with stand-ins for CUDA and NCCL, built for this Python's torch on first use."""

import argparse
import os
import sys
from pathlib import Path

from . import build

CANNOT_RUN_HERE = 77  # the status by which test drivers recognise a skip


def prepend(variable: str, path: Path) -> None:
    os.environ[variable] = os.pathsep.join(filter(None, [str(path), os.environ.get(variable)]))


def main() -> None:
    parser = argparse.ArgumentParser("scripts/cuda-standin", description=__doc__)
    parser.add_argument("--gpus", type=int, default=4, choices=range(1, 65), metavar="N")
    parser.add_argument("--races", default="raise", choices=["raise", "print", "off"])
    parser.add_argument(
        "--serial-nccl",
        action="store_true",
        help="never overlap two NCCL kernels, so that launching in different orders hangs",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    if not args.command:
        parser.error("give a command")
    if obstacle := build.obstacle():
        parser.exit(CANNOT_RUN_HERE, f"cuda-standin: cannot run here, because {obstacle}\n")
    os.environ.update(
        CUDA_STANDIN_GPUS=str(args.gpus),
        CUDA_STANDIN_RACES=args.races,
        CUDA_STANDIN_SERIAL_NCCL=str(int(args.serial_nccl)),
        CUDA_STANDIN_OPERATORS=str(build.operators()),
        TORCH_DISABLE_NATIVE_JIT="1",  # torch's own Triton kernels
    )
    prepend("LD_PRELOAD", build.runtime())
    try:
        os.execvp(args.command[0], args.command)
    except OSError as error:
        sys.exit(f"cuda-standin: cannot run {args.command[0]}: {error.strerror}")


main()
