"""Trying on a toy all that we ask of a reducer, so that an unknown torch leaves DDP as it is."""

import functools

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from .autograd import accumulator
from .ending import after_reducers_wait, before_reducers_wait
from .hook_order import hooks_of
from .reducer import LoneGroup, exact_reducer, has_finished
from .tensors import unobserved

_DTYPES = (torch.float32, torch.float64, torch.float32, torch.float32)
_BUCKETS = [[2, 0], [1], [3]]


@functools.cache
def reducer_fault() -> str:
    """Say how this torch's reducer differs from those that we know; empty if it does not."""
    try:
        with unobserved():
            faults = [fault for fault, is_absent in _rehearse().items() if not is_absent]
    except Exception as error:
        faults = [f"{type(error).__name__}: {str(error).splitlines()[0]}"]
    return f"torch {torch.__version__} has an unknown reducer ({faults[0]})" if faults else ""


def _rehearse() -> dict[str, bool]:
    """Run one backward that the reducer ignores and one that it reduces, on a group of two."""
    toys = [torch.zeros(2, dtype=dtype, device="cpu", requires_grad=True) for dtype in _DTYPES]
    reducer = exact_reducer(toys, _BUCKETS, LoneGroup([]), [False] * 4, False, True, {}, False)
    reducer._push_all_rebuilt_params()
    reducer._rebuild_buckets()  # must now do nothing
    seen, finished = [], []

    def hook(_: None, bucket: dist.GradBucket) -> Future[Tensor]:
        seen.append(list(map(id, bucket.parameters())))
        for queue in (before_reducers_wait, after_reducers_wait):
            queue(0, lambda: finished.append(has_finished(reducer)))
        done: Future[Tensor] = Future()
        done.set_result(bucket.buffer().mul_(3))
        return done

    dist._register_comm_hook(reducer, None, hook)
    notes, ones = [reducer.get_backward_stats()], list(map(torch.ones_like, toys))
    for _ in range(2):
        torch.autograd.backward(toys, ones)
        notes.append(reducer.get_backward_stats())
        reducer.prepare_for_backward([])
    nodes = list(map(accumulator, toys[:2]))
    number = nodes[1].register_hook(print).id
    return {
        "it does not take exact buckets": seen == [[id(toys[i]) for i in b] for b in _BUCKETS],
        "it changes a hook's values": all(toy.grad.tolist() == [6, 6] for toy in toys),  # type: ignore[union-attr]
        "it does not note when it takes gradients": notes[0] == notes[1] != notes[2],
        "it waits at another point": finished == [False, True],
        "autograd hides its hooks": hooks_of(nodes) == [None, {number: print}],
    }
