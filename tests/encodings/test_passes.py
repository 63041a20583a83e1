"""A route scales as it sends, in as few passes as it can, and knows the bytes that it has sent."""

import contextlib
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from machines import pairs
from operations import Operations, bytes_sent
from ranks import device, on_gpus, on_ranks
from torch_arfuse.comm import Routes
from torch_arfuse.comm.groups import Lease
from torch_arfuse.comm.peers import Peers
from torch_arfuse.comm.pipeline import Pipeline, Slot
from torch_arfuse.encodings import DamagedMessageError, Packed
from torch_arfuse.kernels import library, packing

COUNT = 64 * 12 * 20


@contextlib.contextmanager
def open_route(encoding, wire_dtype=None, path="flat"):
    lease = Lease(Peers(dist.group.WORLD, device()))
    routes = Routes(pairs(dist.get_world_size()), lease, wire_dtype)
    routes.keep([path, encoding])
    yield routes.new(path, encoding)
    routes.keep(())


def terms(dtype=torch.float32, count=COUNT, bits=torch.bfloat16):
    """Every rank's values. Some are so small that scaling them rounds."""
    values = torch.randn(dist.get_world_size(), count, generator=torch.Generator().manual_seed(0))
    values = values.to(bits).to(dtype)
    values[:, :50] *= torch.finfo(dtype).tiny
    return values.to(device())


def mean(route, values):
    transfer = route.sum(values, 1 / dist.get_world_size())
    transfer.confirm()
    transfer.collect(values)
    return transfer


@contextlib.contextmanager
def watching():
    """Run the hops on this thread, and list torch's operations and our kernels as passes."""

    def at_once(self, chunks):
        for start in chunks:
            for hop in start(Slot(device())):
                hop()()
        return lambda: None

    def scale_cast(*arguments):
        seen.names.append("scale_cast")
        seen.counts.append(arguments[4])
        return originals["scale_cast"](*arguments)

    def run_packing(pointer):
        job = pointer._obj
        slices = 1 if job.kind == packing.REDUCE else job.slices - (job.slice >= 0)
        seen.names.append(["encode", "reduce", "decode"][job.kind])
        seen.counts.append(job.count * slices / job.slices)
        return originals["run_packing"](pointer)

    originals = dict(kernels := library.kernels_on(torch.empty(0, device=device()).device))
    ours = {f.__name__: f for f in (scale_cast, run_packing) if f.__name__ in kernels}
    with (
        mock.patch.object(Pipeline, "submit", at_once),
        mock.patch.dict(kernels, ours),
        Operations() as seen,
    ):
        yield seen


def passes(encoding, wire_dtype=None):
    """Return how often each operation goes over the bucket. A message's bookkeeping is left out."""
    values, found = terms()[dist.get_rank()], {}
    with open_route(encoding, wire_dtype) as route:
        mean(route, values.clone())
        with watching() as seen:
            mean(route, values)
    for name, count in zip(seen.names, seen.counts, strict=True):
        if count > COUNT // 32:
            found[name] = found.get(name, 0) + count
    return {name: round(count / COUNT, 2) for name, count in found.items()}


@on_ranks(2, gpu=True)
def test_the_passes_over_a_bucket_on_two_ranks():
    narrow = {"scale_cast" if device().type == "cpu" else "mul": 1, "copy_": 1}
    assert passes("raw") == {"mul_": 1}
    assert passes("raw", torch.bfloat16) == narrow
    assert passes("packed") == {"encode": 1, "reduce": 1}
    assert passes("packed", torch.bfloat16) == narrow | {"encode": 1, "reduce": 1}


@on_ranks(3, gpu=True)
def test_on_more_ranks_only_the_three_kernels_pass_over_it():
    assert passes("packed") == {"encode": 0.67, "reduce": 0.33, "decode": 1}


@on_ranks(2, 3, 5, gpu=(2, 3))
def test_the_bits_are_those_of_scaling_summing_and_scaling_again():
    ranks, rank = dist.get_world_size(), dist.get_rank()
    before = 2.0 ** -math.ceil(math.log2(ranks))
    after = 1 / ranks / before
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        for count in (100 * ranks + 1, 1000 * ranks):
            everyone = terms(dtype, count)
            expected = sum((everyone * before).float()).to(dtype) * after
            with open_route("packed") as route:
                mean(route, values := everyone[rank].clone())
            assert torch.equal(values, expected), (dtype, count)
        with open_route("packed") as route:
            transfer = route.scatter(everyone[rank].view(ranks, -1).clone(), 1 / ranks)
            transfer.confirm()
            transfer.collect(share := values.new_empty(1000), rank)
        assert torch.equal(share, expected.view(ranks, -1)[rank]), dtype
        for encoding in ("raw", "packed"):
            with open_route(encoding) as route:
                rows = torch.zeros_like(everyone)
                rows[rank] = everyone[rank]
                transfer = route.gather(rows, 1 / ranks)
                transfer.confirm()
                transfer.collect(rows)
            assert torch.equal(rows, everyone * (1 / ranks)), (dtype, encoding)


@pytest.mark.parametrize("path", ["flat", "two-level", "trees"])
@on_gpus(3)
def test_a_chunk_that_does_not_fit_is_scaled_once(path):
    with open_route("packed", path=path) as route:
        for bits in (torch.bfloat16, torch.bfloat16, torch.float32):
            everyone = terms(bits=bits)
            transfer = mean(route, values := everyone[dist.get_rank()].clone())
            torch.testing.assert_close(values, everyone.mean(0))
    if path == "two-level" and dist.get_rank() == 1:  # it sends nothing across the islands
        assert transfer.sent_bytes() == values.nbytes
    else:
        assert transfer.sent_bytes() > 1.3 * values.nbytes


@on_ranks(3, gpu=True)
def test_a_damaged_message_raises_on_every_rank():
    def damaging(self, chunk, outbox, skip):
        encode(self, chunk, outbox, skip)
        outbox[0, 28:29].add_(1)  # the size of the first tile

    encode, patch = Packed.encode, mock.patch.object(Packed, "encode", damaging)
    with (
        open_route("packed") as route,
        patch if dist.get_rank() == 1 else contextlib.nullcontext(),
        pytest.raises(DamagedMessageError),
    ):
        mean(route, terms()[dist.get_rank()])


@on_ranks(2, 3, gpu=True)
def test_a_transfer_knows_its_bytes():
    values, ranks = terms()[dist.get_rank()], dist.get_world_size()
    for wire_dtype, share in ((None, 1), (torch.bfloat16, 0.5)):
        with open_route("raw", wire_dtype) as route:
            assert mean(route, values.clone()).sent_bytes() == share * values.nbytes
    with open_route("packed") as route:
        mean(route, values.clone())
        with bytes_sent() as sent:
            sent_bytes = mean(route, values.clone()).sent_bytes()
    wire_bytes = sum(sent)
    assert sent_bytes == round(wire_bytes * ranks / (2 * (ranks - 1))) < values.nbytes / 2
