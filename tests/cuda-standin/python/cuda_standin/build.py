"""Compiling the libraries, each once for its sources and the installed torch."""

import fcntl
import hashlib
import importlib.util
import os
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

SOURCES = Path(__file__).resolve().parents[2] / "src"
_OPERATORS, _KERNELS = SOURCES / "operators.cpp", SOURCES / "arfuse_kernels.cpp"
_HEADERS = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include")
_COMPILER = os.environ.get("CXX", "c++")


def obstacle() -> str:
    """Say why the stand-in cannot be built here. The answer is empty if it can."""
    torch = _torch_version()
    if sys.platform != "linux":
        return "it needs Linux"
    if not (torch["cuda"] or "").startswith("13."):
        return f"it needs a torch wheel built for CUDA 13, and this is {torch['__version__']}"
    if not (_HEADERS / "cuda_runtime_api.h").exists():
        return f"CUDA's headers are not in {_HEADERS} (set CUDA_HOME)"
    if not shutil.which(_COMPILER):
        return f"there is no C++ compiler named {_COMPILER} (set CXX)"
    return ""


def runtime() -> Path:
    """CUDA's runtime and NCCL. It goes by the driver's name, so that it is found as that too."""
    sources = sorted(set(SOURCES.glob("*.cpp")) - {_OPERATORS, _KERNELS})
    nccl_headers = _package("nvidia.nccl") / "include"
    return _library("runtime", sources, ["-O2", f"-I{nccl_headers}", "-Wl,-soname,libcuda.so.1"])


def operators() -> Path:
    torch = _package("torch")
    flags = ["-O1", f"-isystem{torch}/include", f"-L{torch}/lib"]
    flags += ["-lc10", "-lc10_cuda", "-ltorch_cpu", "-ltorch_cuda"]
    return _library("operators", [_OPERATORS], flags)


def arfuse_kernels(csrc: Path) -> Path:
    launch = re.compile(r"(\w+(?:<[\w, ]+>)?)\s*<<<(.+?)>>>", re.DOTALL)
    files = {header.name: header.read_text() for header in sorted(csrc.glob("*.h"))}
    files["cuda_for_host.cu"] = launch.sub(r"Grid{\2}(\1)", (csrc / "cuda.cu").read_text())
    flags = ["-O2", "-fno-strict-aliasing", "-ffp-contract=off"]
    return _library("kernels", [_KERNELS], flags, files)


def _library(
    name: str, sources: Sequence[Path], flags: list[str], files: dict[str, str] | None = None
) -> Path:
    torch = _torch_version()
    texts = [path.read_text() for path in (*sources, *sorted(SOURCES.glob("*.h")))]
    key = repr((texts, flags, files, torch["__version__"], torch["git_version"]))
    default_cache = Path(tempfile.gettempdir(), f"cuda-standin-{os.getuid()}")
    cache = Path(os.environ.get("CUDA_STANDIN_CACHE", default_cache))
    library = cache / f"{name}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.so"
    if library.exists():
        return library
    cache.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(cache / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if library.exists():  # another process has just built it
            return library
        print(f"cuda-standin: building the {name}", file=sys.stderr)
        with tempfile.TemporaryDirectory(dir=cache) as folder:
            for file, text in (files or {}).items():
                Path(folder, file).write_text(text)
            command = [_COMPILER, "-std=c++20", "-shared", "-fPIC", "-pthread"]
            command += [f"-isystem{_HEADERS}", f"-I{folder}"]
            subprocess.run([*command, *sources, *flags, "-o", f"{folder}/out"], check=True)
            Path(folder, "out").rename(library)
    return library


def _package(name: str) -> Path:
    """Find a package's folder without importing it."""
    return Path(next(iter(importlib.util.find_spec(name).submodule_search_locations)))


def _torch_version() -> dict[str, str]:
    return runpy.run_path(str(_package("torch") / "version.py"))
