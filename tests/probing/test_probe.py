from unittest import mock

import pytest
import torch
import torch.distributed as dist

from ranks import assert_same_on_every_rank, device, on_ranks
from torch_arfuse.comm.peers import Peers
from torch_arfuse.probing.links import probe


@on_ranks(2, 3, gpu=True)
def test_every_rank_gets_the_same_curve():
    peers = Peers(dist.group.WORLD, device())
    cost = probe(
        peers, {"flat": lambda t: dist.all_reduce(t, async_op=True).wait}, 300_000, torch.bfloat16
    )
    assert_same_on_every_rank(cost)
    assert cost.links["flat"].sizes_bytes[0] == 1024 and cost.links["flat"].latency_s > 0
    assert cost.launch_s > 0 and cost.pack_s_per_byte > 0 and cost.wire_dtype == "bfloat16"


class TokenBucketRoute:
    """Moves a clock of its own, as a shaped link would: free at first, then at its rate."""

    def __init__(self, bytes_per_s):
        self.bytes_per_s, self.tokens, self.now_s = bytes_per_s, 64 * 1024, 0.0

    def launch(self, tensor):
        self.now_s += 1e-4 + max(0, tensor.nbytes - self.tokens) / self.bytes_per_s
        self.tokens = max(0, self.tokens - tensor.nbytes)
        return mock.Mock()


@pytest.mark.parametrize("bytes_per_s", [125e3, 1.25e6, 125e6, 10e9])
@on_ranks(1)
def test_the_probe_keeps_to_its_budget_on_any_link(bytes_per_s):
    route = TokenBucketRoute(bytes_per_s)
    with mock.patch("torch_arfuse.trace.Clock.mark", lambda _: route.now_s):
        cost = probe(Peers(dist.group.WORLD, device()), {"flat": route.launch}, 10**10, None)
    assert route.now_s < 3
    assert cost.baseline.time_s(1e9) == pytest.approx(1e9 / bytes_per_s, rel=0.1)


@on_ranks(1)
def test_a_long_latency_does_not_end_the_probe_before_the_bandwidth_shows():
    now_s = [0.0]

    def launch(tensor):
        now_s[0] += 8e-3 + tensor.nbytes / 1e8
        return mock.Mock()

    with mock.patch("torch_arfuse.trace.Clock.mark", lambda _: now_s[0]):
        cost = probe(Peers(dist.group.WORLD, device()), {"flat": launch}, 10**8, None, 0.7)
    assert cost.baseline.time_s(1e9) == pytest.approx(10, rel=0.3)
