"""Which cut each kind of call gets."""

from collections import OrderedDict
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ..comm.peers import Peers
from ..planning import FLAT, Link
from ..planning.unmeasured import assumed_cost
from ..probing.links import probe
from .choose import Candidate, cheapest
from .part import Range, shares
from .recording import Recording
from .registry import AXES

_KEPT_CHOICES = 1024
_PROBE_BYTES, _PROBE_S = 2**22, 0.3


class Cuts:
    """With ``"auto"``, a kind of call first gets the cut with the most even shares. Its recording
    then prices both cuts, and later calls get the cheaper one.
    """

    def __init__(self, cut: str, peers: Peers) -> None:
        self._cut, self._peers = cut, peers
        self._link = self._measure_link()
        self._chosen: OrderedDict[str, str] = OrderedDict()

    def for_call(self, kind: str, inputs: Sequence[Tensor]) -> str:
        if self._cut != "auto":
            return self._cut
        return self._chosen.get(kind) or min(AXES, key=lambda cut: self._busiest(cut, inputs, 1))

    def price(
        self, kind: str, inputs: Sequence[Tensor], recording: Recording, gradient_bytes: int | None
    ) -> None:
        """Choose the cut for this kind of call, unless it has one. A collective."""
        if self._cut != "auto" or kind in self._chosen:
            return
        peers = self._peers
        tried = [Candidate.of(recording, cut, peers.rank, peers.size) for cut in AXES]
        candidates = [candidate for candidate in tried if candidate.cut_s] or tried
        costs_s = [
            c.costs_s(self._link, self._busiest(c.cut, inputs, 1 / peers.size), gradient_bytes)
            for c in candidates
        ]
        self._chosen[kind] = peers.broadcast(candidates[cheapest(costs_s)].cut)
        if len(self._chosen) > _KEPT_CHOICES:
            self._chosen.popitem(last=False)

    def slices(self, cut: str, inputs: Sequence[Tensor]) -> tuple[Range, ...]:
        """Return each rank's share of the first input that is large enough."""
        sizes = (t.shape[AXES[cut]] for t in inputs if cut in AXES and t.ndim > AXES[cut])
        size = next((size for size in sizes if size >= self._peers.size), 0)
        return tuple(shares(size, self._peers.size)) if size else ()

    def _busiest(self, cut: str, inputs: Sequence[Tensor], unknown: float) -> float:
        slices = self.slices(cut, inputs)
        return max(end - start for start, end in slices) / slices[-1][1] if slices else unknown

    def _measure_link(self) -> Link:
        peers = self._peers
        if self._cut != "auto" or peers.count(torch.are_deterministic_algorithms_enabled()):
            return assumed_cost(peers.device.type, None).baseline

        def launch(values: Tensor) -> Callable[[], object]:
            work: dist.Work = dist.all_reduce(values, group=peers.group, async_op=True)
            return work.wait

        return probe(peers, {FLAT: launch}, _PROBE_BYTES, None, _PROBE_S).baseline
