"""Worker processes that the whole suite shares. Each test gets a fresh process group in them."""

import contextlib
import faulthandler
import functools
import gc
import importlib
import inspect
import multiprocessing
import os
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

import cuda_standin
from shared_gpu import share_gpu

COLLECTIVE_TIMEOUT = timedelta(seconds=60)
TEST_TIMEOUT_S = 240
MOST_RANKS = 8
_excused = set()

# A worker is forked from a server that has imported torch, and has never used it.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch_arfuse", "torch._dynamo", "pytest"])


def on_ranks(*worlds, gpu=False):
    """Run the test's body on every rank, once for each world size.

    With ``gpu``, it also runs on NCCL under the gpu mark: on the first two sizes, or on the sizes
    given. The body asks ``device()`` which it is.
    """
    cases = [pytest.param(world, "gloo", id=f"{world}ranks") for world in worlds]
    for world in worlds[:2] if gpu is True else gpu or ():
        cases.append(pytest.param(world, "nccl", id=f"{world}gpus", marks=pytest.mark.gpu))

    def decorate(body):
        @functools.wraps(body)
        def test(pools, world, backend, **kwargs):
            pools[backend].run(world, body.__module__, body.__name__, kwargs)

        names = ["pools", "world", "backend", *inspect.signature(body).parameters]
        test.__signature__ = inspect.Signature(
            [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
        )
        return pytest.mark.parametrize(("world", "backend"), cases)(test)

    return decorate


def on_gpus(*worlds):
    return on_ranks(gpu=worlds)


def device():
    if dist.get_backend() == "nccl":
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def from_every_rank(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def assert_same_on_every_rank(value):
    values = from_every_rank(value)
    assert all(other == value for other in values), values


def threads_and_files():
    gc.collect()
    return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))


class Pool:
    def __init__(self, backend):
        self.backend = backend
        self.workers = []

    def run(self, world, module, name, kwargs):
        for rank, (process, _) in enumerate(self.workers):
            if not process.is_alive():
                self._fail(f"rank {rank} died after an earlier test, with {process.exitcode}")
        for rank in range(len(self.workers), world):
            ours, theirs = CONTEXT.Pipe()
            process = CONTEXT.Process(target=_serve, args=(theirs, rank, self.backend), daemon=True)
            process.start()
            theirs.close()
            self.workers.append((process, ours))
        waiting = {pipe: rank for rank, (_, pipe) in enumerate(self.workers[:world])}
        deadline = time.monotonic() + TEST_TIMEOUT_S
        with tempfile.TemporaryDirectory() as folder:
            for pipe in waiting:
                pipe.send((world, f"file://{folder}/store", module, name, kwargs))
            while waiting:
                ready = wait(list(waiting), deadline - time.monotonic())
                if not ready:
                    self._fail(f"ranks {sorted(waiting.values())} hung")
                for pipe in ready:
                    rank = waiting.pop(pipe)
                    try:
                        failure = pipe.recv()
                    except EOFError:
                        process, _ = self.workers[rank]
                        process.join()
                        failure = f"the process died with status {process.exitcode}"
                    if failure:
                        self._fail(f"rank {rank}: {failure}")

    def close(self):
        for process, _ in self.workers:
            process.kill()
            process.join()
        self.workers = []

    def _fail(self, message):
        self.close()
        pytest.fail(message, pytrace=False)


def second_group(**options):
    """A process group of all ranks. With stock DDP too, its kernels can run beside the first's."""
    _excused.add("nccl_unordered")
    return dist.new_group(**options)


@contextlib.contextmanager
def _without_faults():
    """Fails even if the test's code has caught the stand-in's error."""
    _excused.clear()
    with cuda_standin.counting() as counted:
        yield
    assert not counted["faults"], "the CUDA stand-in printed a fault"
    is_ordered = not counted["nccl_unordered"] or "nccl_unordered" in _excused
    assert is_ordered, "two NCCL communicators could run at the same time"


def _serve(pipe, rank, backend):
    faulthandler.enable()
    torch.set_num_threads(1)
    if hasattr(os, "SCHED_BATCH"):
        # On few cores, Gloo's loop would preempt the holder of a lock, and spin for a time slice.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if backend == "nccl":
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        if torch.cuda.device_count() < MOST_RANKS:
            share_gpu(rank)
        torch.cuda.set_device(rank % torch.cuda.device_count())
        torch.backends.cudnn.allow_tf32 = False
    while True:
        world, store, module, name, kwargs = pipe.recv()
        faulthandler.dump_traceback_later(TEST_TIMEOUT_S - 5)
        try:
            body = getattr(importlib.import_module(module), name).__wrapped__
            dist.init_process_group(backend, store, COLLECTIVE_TIMEOUT, world, rank)
            torch.manual_seed(rank)
            with _without_faults() if cuda_standin.is_active() else contextlib.nullcontext():
                body(**kwargs)
            torch.use_deterministic_algorithms(False)
            from_every_rank("done")
            gc.collect(1)
            dist.destroy_process_group()
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc())
        faulthandler.cancel_dump_traceback_later()
