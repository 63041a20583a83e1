"""Large weights are gathered from where they lie, and packed if the gradients are."""

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim

import torch_arfuse as arfuse
from operations import bytes_sent
from ranks import assert_same_on_every_rank, on_ranks
from trainers import Trainers
from twins import SETTLES_WITHIN, WIDTH


def wide():
    """The middle weight has shares of more than one chunk."""
    layers = nn.Linear(WIDTH, 768), nn.Tanh(), nn.Linear(768, 768), nn.Tanh(), nn.Linear(768, 5)
    return nn.Sequential(*layers)


def settled(packing, overlap):
    config = arfuse.Config(planner="size", packing=packing)
    trainers = Trainers(wide(), optim.SGD, config=config, overlap=overlap)
    for _ in range(SETTLES_WITHIN):
        if not trainers.fused.fusion.settled:
            trainers.step()
    trainers.train(3)
    return trainers


def gathered_share(trainers):
    """Take a step, and return the bytes that it sends as a share of the raw weights'."""
    trainers.backward()
    with bytes_sent() as sizes:
        trainers.update()
        trainers.fused.state_dict()  # which waits for the weights
    sent = sum(sizes)
    total = sum(weight.nbytes for weight in trainers.stock.parameters())
    return sent / (total - total / dist.get_world_size())


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("packing", [False, True])
@on_ranks(2, 3)
def test_large_weights_follow_ddp_raw_or_packed(packing, overlap):
    trainers = settled(packing, overlap)
    share = gathered_share(trainers)
    assert 0.8 < share < 0.9 if packing else share == pytest.approx(1, rel=1e-3)
    trainers.step()
    assert trainers.in_flight() == 6 * overlap
    assert ("sends the weights packed" in str(trainers.fused.fusion.report(quiet=True))) == packing
    trainers.assert_same_weights()
    assert_same_on_every_rank(
        [p.view(torch.int32).sum().item() for p in trainers.fused.parameters()]
    )

    trainers.fused.fusion.close()
    trainers.train(2)
    trainers.assert_same_weights()


@on_ranks(2)
def test_weights_stay_raw_where_they_shrink_too_little_to_pay():
    trainers = settled(True, False)
    trainers.sharded._updater.gatherer.choose_encoding({"packed": 0.7})
    assert gathered_share(trainers) == pytest.approx(1, rel=1e-3)


@on_ranks(2)
def test_a_large_weight_keeps_its_old_values_until_it_is_waited_for():
    trainers = settled(False, True)
    weight = trainers.fused.module[2].weight
    old = weight.detach().double().chunk(2)[1 - dist.get_rank()]
    trainers.step()
    dist.barrier()
    found = torch.as_tensor(weight, dtype=torch.float64)
    assert torch.equal(found.chunk(2)[1 - dist.get_rank()], old)
    trainers.assert_same_weights()


@on_ranks(2)
def test_a_large_weight_whose_memory_format_differs_between_the_ranks():
    trainers = settled(True, True)
    trainers.backward()
    if dist.get_rank():
        weight = trainers.fused.module[2].weight
        weight.data = weight.data.T.contiguous().T
    trainers.update()
    trainers.assert_same_weights()
