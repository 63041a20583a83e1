"""Measuring how far a code shrinks the real gradients, and how fast its kernels are."""

from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ..comm.peers import Peers
from ..encodings import ENCODINGS, Chunk, Code, Outcome
from ..planning.cost import EncodingCost
from ..planning.exchange import Speed
from ..trace import Clock, dtype_name

_TIMED_VALUES = {"cpu": 2**18, "cuda": 2**21}
_ROUNDS = 5
_RUN = 1024  # neighbouring values, which a code may treat together
_MOST_RUNS = 16


def unpriced(name: str) -> EncodingCost:
    """Return a cost for an encoding that is forced when no clock may be used."""
    return EncodingCost(frozenset(map(dtype_name, _code_of(name).dtypes)))


def sample_of(gradient: Tensor) -> Tensor:
    """Copy some runs of values, from all over a gradient as it lies in memory."""
    flat = gradient.detach().as_strided((gradient.numel(),), (1,))
    runs = min(_MOST_RUNS, len(flat) // (64 * _RUN))
    if not runs:
        return flat[:_RUN].clone()
    return flat.as_strided((runs, _RUN), (len(flat) // runs, 1)).flatten().clone()


def measured_shares(
    peers: Peers, name: str, samples: Mapping[str, Tensor], terms: int = 1
) -> dict[str, float]:
    """Return the share of each sample's bytes that the code leaves. A collective.

    The samples are first summed over ``terms`` ranks.
    """
    code = _code_of(name)
    shares: dict[str, float] = {}
    for dtype in sorted(code.dtypes, key=str):
        taken = {
            n: sample for n, sample in samples.items() if sample.dtype == dtype and len(sample)
        }
        if not (values := list(taken.values())):
            continue
        if terms > 1:
            sums = torch.cat(values)
            dist.all_reduce(sums if peers.rank < terms else sums.zero_(), group=peers.group)
            values = list(sums.split(list(map(len, values))))
        sizes = zip(_coded_bytes(code, values), values, strict=True)
        shares |= zip(taken, peers.max([size / v.nbytes for size, v in sizes]), strict=True)
    return shares


def measured_speed(peers: Peers, name: str, gradient_bytes: int, terms: int) -> Speed:
    """Time the kernels on a sum of ``terms`` gradients like those of autocast. A collective."""
    generator = torch.Generator().manual_seed(peers.rank)
    count = min(_TIMED_VALUES[peers.device.type], _RUN * max(1, gradient_bytes // 128 // _RUN))
    values = torch.zeros(count, dtype=torch.float32, device="cpu")
    for _ in range(terms):
        values += torch.randn(count, generator=generator, dtype=torch.bfloat16, device="cpu")
    values = values.to(peers.device)
    # Noise only ever adds time.
    times_s = map(
        min, zip(*(_coding_s(_code_of(name), values) for _ in range(_ROUNDS)), strict=True)
    )
    return Speed(*(time_s / values.nbytes for time_s in peers.max(list(times_s))))


def _code_of(name: str) -> Code:
    code = ENCODINGS[name].code
    assert code is not None, "an encoding that the backend sums needs no probe of its own"
    return code


def _whole(values: Tensor) -> Chunk:
    """Return a chunk that is one message."""
    outcome = values.new_zeros(len(Outcome._fields), dtype=torch.float32)
    return Chunk(values, 1, 1.0, 1.0, values.new_zeros(3, dtype=torch.int32), outcome)


def _coded_bytes(code: Code, samples: Sequence[Tensor]) -> list[int]:
    """Return the size of each sample's message."""
    headers = samples[0].new_empty(len(samples), code.header_bytes, dtype=torch.uint8).unbind()
    chunk = _whole(samples[0])
    for sample, header in zip(samples, headers, strict=True):
        code.encode(chunk._replace(values=sample), header)
    return code.sizes(headers)


def _coding_s(code: Code, values: Tensor) -> tuple[float, float]:
    """Return the time to encode the values once, and the time to decode and add them."""
    clock, chunk, total = Clock(values.device), _whole(values), values.clone()
    message = values.new_empty(1, code.most_bytes(values, 1), dtype=torch.uint8)
    start = clock.mark()
    code.encode(chunk, message)
    middle = clock.mark()
    code.reduce(chunk, 0, message, 1, total)
    end = clock.mark()
    return clock.between_s(start, middle), clock.between_s(middle, end)
