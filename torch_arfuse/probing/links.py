"""Timing the real process group. Every decision uses times that all ranks have agreed on."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import median

import torch
from torch import Tensor

from .. import kernels
from ..comm.peers import Peers
from ..comm.pipeline import Wait, wait_for
from ..comm.route import Route
from ..planning import FLAT, CostModel, Link
from ..planning.unmeasured import assumed_cost
from ..trace import Clock, dtype_name

Launch = Callable[[Tensor], Wait]
"""Starts one collective on a buffer."""

_BUDGET_S = 1.5  # for all paths together
_CLEAR_GAIN = 0.05  # over flat, for another path to count as faster
_SPARE_S = 0.5  # beyond the budget, to get a last point that can be trusted
_ROUND_S = 0.03
_ROUNDS = 3
_MAX_BURST = 8
_SMALLEST_BYTES = 1024
_GROWTH = 4
LARGEST_BYTES = {"cpu": 32 * 2**20, "cuda": 256 * 2**20}


@dataclass(frozen=True)
class _Sample:
    """The times of one message."""

    size_bytes: int
    transfer_s: float
    launch_s: float
    cpu_s: float


def summing(route: Route) -> Launch:
    def launch(values: Tensor) -> Wait:
        transfer = route.sum(values, 1.0)
        return partial(wait_for, [transfer.confirm, transfer.wait])

    return launch


def probe(
    peers: Peers,
    paths: Mapping[str, Launch],
    gradient_bytes: int,
    wire_dtype: torch.dtype | None,
    budget_s: float | None = None,
    on_size: Callable[[str, int], None] = lambda path, size_bytes: None,
) -> CostModel:
    """Measure the cost model, for ``budget_s`` on each path.

    Its slow-down is a first guess, for real steps to correct.
    """
    budget_s = budget_s or _BUDGET_S / len(paths)
    size_bytes = max(_SMALLEST_BYTES, min(gradient_bytes, LARGEST_BYTES[peers.device.type]))
    buffer = torch.zeros(size_bytes // 4, dtype=torch.float32, device=peers.device)
    samples = {
        name: _sweep(peers, launch, buffer, budget_s, partial(on_size, name))
        for name, launch in paths.items()
    }
    links = {
        name: Link.fitted([s.size_bytes for s in curve], [s.transfer_s for s in curve])
        for name, curve in samples.items()
    }
    links |= {n: links[n].distrusted(links[FLAT], _CLEAR_GAIN) for n in links if n != FLAT}
    flat = samples[FLAT]
    if peers.device.type == "cpu":  # the transport and backward draw on the same processors
        launch_s = median(sample.cpu_s for sample in flat[:3])
        slowdown = min(1.0, flat[-1].cpu_s / flat[-1].transfer_s)
    else:
        launch_s = median(sample.launch_s for sample in flat)
        slowdown = assumed_cost(peers.device.type, None).slowdown
    (pack_s_per_byte,) = peers.max([_time_pack(peers, buffer, wire_dtype)])
    wire_name = None if wire_dtype is None else dtype_name(wire_dtype)
    return CostModel(links, launch_s, pack_s_per_byte, slowdown, wire_name)


def _sweep(
    peers: Peers,
    launch: Launch,
    buffer: Tensor,
    budget_s: float,
    on_size: Callable[[int], None],
) -> list[_Sample]:
    """Time ever larger messages, until the buffer or the budget runs out."""
    # Connections are made on first use, so this message has a slice for every rank.
    _time_burst(peers, launch, [buffer[: max(peers.size, _SMALLEST_BYTES // 4)]])
    expected_s = _time_burst(peers, launch, [buffer[:1]]).transfer_s
    samples: list[_Sample] = []
    spare_s = min(budget_s, _SPARE_S)
    size_bytes = _SMALLEST_BYTES
    while True:
        burst = max(1, min(_MAX_BURST, buffer.nbytes // size_bytes, int(_ROUND_S / expected_s)))
        messages = buffer[: burst * size_bytes // 4].chunk(burst)
        rounds: list[_Sample] = []
        while (
            not rounds
            or (len(rounds) < _ROUNDS and rounds[-1].transfer_s * burst < budget_s)
            or (
                len(rounds) == 1 and budget_s > -spare_s  # a stall must not be the only sample
            )
        ):
            rounds.append(_time_burst(peers, launch, messages))
            budget_s -= rounds[-1].transfer_s * burst
        samples.append(sorted(rounds, key=lambda s: s.transfer_s)[(len(rounds) - 1) // 2])
        on_size(size_bytes)
        next_bytes = min(size_bytes * _GROWTH, buffer.nbytes)
        expected_s = samples[-1].transfer_s * next_bytes / size_bytes
        # The curve goes on in proportion to its last point, so that must not be all latency.
        grows = len(samples) > 1 and samples[-1].transfer_s > 2 * samples[-2].transfer_s
        if next_bytes == size_bytes or (
            expected_s * _ROUNDS > budget_s and (grows or budget_s < -spare_s)
        ):
            return samples
        size_bytes = next_bytes


def _time_burst(peers: Peers, launch: Launch, messages: Sequence[Tensor]) -> _Sample:
    """Back to back, as groups go when the link is what limits the step."""
    clock = Clock(peers.device)
    start, host_start_s, cpu_start_s = clock.mark(), time.perf_counter(), time.process_time()
    in_flight = list(map(launch, messages))
    launch_s = time.perf_counter() - host_start_s
    wait_for(in_flight)
    transfer_s = max(1e-7, clock.between_s(start, clock.mark()))
    times_s = peers.max([transfer_s, launch_s, time.process_time() - cpu_start_s])
    return _Sample(messages[0].nbytes, *(time_s / len(messages) for time_s in times_s))


def _time_pack(peers: Peers, buffer: Tensor, wire_dtype: torch.dtype | None) -> float:
    clock = Clock(peers.device)
    wire = None if wire_dtype is None else torch.zeros_like(buffer, dtype=wire_dtype)
    rounds_s = []
    for _ in range(_ROUNDS):
        start = clock.mark()
        if wire is None:
            buffer.mul_(1 / peers.size)
        else:
            kernels.scale_cast(buffer, kernels.scale_cast(wire, buffer, 1 / peers.size))
        rounds_s.append(clock.between_s(start, clock.mark()))
    return median(rounds_s) / buffer.nbytes
