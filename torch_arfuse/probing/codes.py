"""Measuring what a code costs on the real links, and how far it shrinks the real gradients."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from ..comm.peers import Peers
from ..comm.routes import Routes
from ..encodings import ENCODINGS, Code
from ..planning import CostModel, Link
from ..planning.cost import EncodingCost
from ..planning.unmeasured import HOST_WAIT_S
from ..trace import Clock, dtype_name
from .links import probe_buffer, probe_link, summing

_BUDGET_S = 0.6  # for all paths together
_SAMPLE_VALUES = {"cpu": 2**18, "cuda": 2**21}
_ROUNDS = 3
_LEAST_SAVED_S = 1e-3
_RUN = 256  # neighbouring values, which a code may treat together
_MOST_RUNS = 64


def code_of(name: str) -> Code:
    code = ENCODINGS[name].code
    assert code is not None, "an encoding that the backend sums needs no probe of its own"
    return code


def unpriced(name: str) -> EncodingCost:
    """Return a cost for an encoding that is forced when no clock may be used."""
    return EncodingCost({}, 0.0, frozenset(map(dtype_name, code_of(name).dtypes)))


def price_code(peers: Peers, name: str, raw: CostModel, gradient_bytes: int) -> EncodingCost | None:
    """Return None if the code takes longer than the bytes that it could save. A collective.

    Its links are taken to be those of ``raw``.
    """
    code, sample = code_of(name), _typical_values(peers, gradient_bytes)
    (share,) = sent_shares(peers, code, [sample])
    (s_per_byte,) = peers.max([_time_code(code, sample) / sample.nbytes])
    s_per_byte *= 1 if peers.size <= 2 else 1.5  # the sums are written and read as well
    best = min(raw.links.values(), key=lambda link: link.s_per_byte)
    saved_s = float(best.time_s(gradient_bytes) - best.time_s(share * gradient_bytes))
    step_s = HOST_WAIT_S if peers.device.type == "cuda" else 0.0
    if saved_s < s_per_byte * gradient_bytes + step_s + _LEAST_SAVED_S:
        return None
    return replace(unpriced(name), s_per_byte=s_per_byte, typical_share=share, step_s=step_s)


def with_links(
    price: EncodingCost, peers: Peers, routes: Routes, name: str, gradient_bytes: int
) -> EncodingCost:
    """Add the time of the real exchange on each open path. A collective."""
    buffer, links = probe_buffer(peers, gradient_bytes), {}
    fill = partial(_fill, _typical_values(peers, gradient_bytes))
    for path in routes.open:
        launch = summing(routes.new(path, name, False))
        link = probe_link(peers, launch, buffer, _BUDGET_S / len(routes.open), fill)
        sent_bytes = tuple(price.typical_share * size for size in link.sizes_bytes)
        links[path] = Link(sent_bytes, link.times_s)
    return replace(price, links=links)


def _typical_values(peers: Peers, gradient_bytes: int) -> Tensor:
    """Draw values like gradients under autocast. Zeros would flatter any code."""
    generator = torch.Generator().manual_seed(peers.rank)
    count = min(_SAMPLE_VALUES[peers.device.type], max(_RUN, gradient_bytes // 128))
    values = torch.randn(count, generator=generator, dtype=torch.float32, device="cpu")
    return values.bfloat16().float().to(peers.device)


def sample_of(gradient: Tensor) -> Tensor:
    """Copy some runs of values, from all over a gradient as it lies in memory."""
    flat = gradient.detach().as_strided((gradient.numel(),), (1,))
    runs = min(_MOST_RUNS, len(flat) // (64 * _RUN))
    if not runs:
        return flat[:_RUN].clone()
    return flat.as_strided((runs, _RUN), (len(flat) // runs, 1)).flatten().clone()


def measured_shares(peers: Peers, name: str, samples: Mapping[str, Tensor]) -> dict[str, float]:
    """Return the share of each gradient's bytes that the code would send. A collective."""
    code = code_of(name)
    shares: dict[str, float] = {}
    for dtype in sorted(code.dtypes, key=str):
        if names := [n for n, sample in samples.items() if sample.dtype == dtype and len(sample)]:
            found = sent_shares(peers, code, [samples[n] for n in names])
            shares |= dict(zip(names, found, strict=True))
    return shares


def sent_shares(peers: Peers, code: Code, samples: Sequence[Tensor]) -> list[float]:
    """Two ranks swap their own values. With more, half of the messages are sums."""
    stages = [samples]
    if peers.size > 2:
        dist.all_reduce(sums := torch.cat(list(samples)), group=peers.group)
        stages.append(sums.split(list(map(len, samples))))
    nowhere = torch.empty(0, dtype=torch.uint8, device=peers.device)
    sizes = [code.encode(sample, nowhere) for stage in stages for sample in stage]
    sizes_bytes = torch.stack(list(map(torch.as_tensor, sizes))).view(len(stages), -1).tolist()
    totals = map(sum, zip(*sizes_bytes, strict=True))
    return peers.max([t / len(stages) / s.nbytes for t, s in zip(totals, samples, strict=True)])


def _time_code(code: Code, sample: Tensor) -> float:
    clock, times_s = Clock(sample.device), []
    message, total = sample.new_empty(code.most_bytes(sample), dtype=torch.uint8), sample.clone()
    for _ in range(_ROUNDS):
        start = clock.mark()
        code.encode(sample, message)
        code.decode(message, total, True)
        times_s.append(clock.between_s(start, clock.mark()))
    return min(times_s)


def _fill(sample: Tensor, message: Tensor) -> None:
    for piece in message.split(len(sample)):
        piece.copy_(sample[: len(piece)])
