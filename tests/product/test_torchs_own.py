"""PyTorch's own tests of DDP, from the installed torch, with FusedDDP in DDP's place."""

import ast
import contextlib
import importlib.util
import os
import re
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import cuda_standin
import torch_arfuse as arfuse
from ranks import Pool, on_ranks

SOURCE = Path(torch.__file__).parent / "testing/_internal/distributed/distributed_test.py"
DIFFERENT = {
    "test_ddp_profiling_torch_profiler": "it counts allreduces while planning sends its own",
    "test_detect_ddp_is_actually_static": "a new reducer has not seen the step before",
}
"""docs/compatibility.md explains each of these."""
TOO_LARGE_FOR_A_CPU = {"test_ddp_uneven_inputs"}


def cases():
    """Name the tests that build a DDP, without importing them: that changes torch's settings."""
    classes = (n for n in ast.walk(ast.parse(SOURCE.read_text())) if isinstance(n, ast.ClassDef))
    base = next(node for node in classes if node.name == "_DistTestBase")
    methods = {f.name: ast.unparse(f) for f in base.body if isinstance(f, ast.FunctionDef)}

    def builds(name, seen=()):
        callees = set(re.findall(r"self\.(\w+)", methods[name])) & methods.keys() - {name, *seen}
        is_direct = "DistributedDataParallel(" in methods[name].partition(f"def {name}(")[2]
        return is_direct or any(builds(callee, (name, *seen)) for callee in callees)

    def case(name):
        if re.search("skip_if_(lt_x|no)_gpu", methods[name].partition("def ")[0]):
            return pytest.param(name, "nccl", marks=pytest.mark.gpu)
        return pytest.param(name, "gloo")

    return [case(name) for name in methods if name.startswith("test_") and builds(name)]


@on_ranks(2)
def run_case(name, fused, skipped):
    os.environ.update(BACKEND=dist.get_backend(), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    os.environ["PYTORCH_PRINT_REPRO_ON_FAILURE"] = "0"
    from torch.testing._internal.distributed import distributed_test as theirs

    class Case(theirs.TestDistBackend, theirs.DistributedTest._DistTestBase):
        def _barrier(self, *args, **kwargs):
            """Theirs polls files. The pool already keeps the ranks in step between tests."""

    case = Case(name)
    case.rank, case.file_name = dist.get_rank(), f"{skipped}.store"
    torch.manual_seed(0)
    with contextlib.ExitStack() as stack:
        stack.callback(dist.set_debug_level, dist.get_debug_level())
        stack.enter_context(mock.patch.dict(os.environ, TEMP_DIR=os.path.dirname(skipped)))
        for owner in (theirs, torch.nn.parallel) if fused else ():
            stack.enter_context(
                mock.patch.object(owner, "DistributedDataParallel", arfuse.FusedDDP)
            )
        try:
            getattr(case, name)()
        except (unittest.SkipTest, SystemExit):
            Path(skipped).touch()


@pytest.fixture(scope="module")
def own_pools():
    if not importlib.util.find_spec("expecttest"):
        pytest.skip("torch's tests need expecttest")
    pools = {backend: Pool(backend) for backend in ("gloo", "nccl")}
    yield pools
    for pool in pools.values():
        pool.close()


def run(pool, name, fused):
    """Return False if torch skips it."""
    with tempfile.TemporaryDirectory() as folder:
        skipped = Path(folder, "skipped")
        pool.run(2, __name__, "run_case", {"name": name, "fused": fused, "skipped": str(skipped)})
        return not skipped.exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("test_DistributedDataParallelCPU", "gloo"),
        pytest.param("test_ddp_hook_parity_allreduce", "nccl", marks=pytest.mark.gpu),
    ],
)
def test_they_can_run_here(name, backend, own_pools):
    """Otherwise every case would be skipped, as one that fails on stock DDP too."""
    if backend == "nccl" and torch.cuda.device_count() < 2:
        pytest.skip("torch's tests need 2 GPUs")
    assert run(own_pools[backend], name, fused=False)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "backend"), cases())
def test_torchs_own(name, backend, own_pools):
    if name in TOO_LARGE_FOR_A_CPU and cuda_standin.is_active():
        pytest.skip("its convolutions need a real GPU")
    try:
        if not run(own_pools[backend], name, fused=True):
            pytest.skip("torch skips it here")
    except pytest.fail.Exception as failure:
        try:
            run(own_pools[backend], name, fused=False)
        except pytest.fail.Exception as theirs:
            pytest.skip(f"it fails on stock DDP too: {str(theirs)[-300:]}")
        if name not in DIFFERENT:
            raise failure from None
        pytest.xfail(DIFFERENT[name])
