"""Comparing a deployed model with one process, in float64."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import torch_arfuse as arfuse
from ranks import device

CUTS = pytest.mark.parametrize("cut", ["batch", "height"])


class Around(nn.Module):
    """``function`` between two convolutions, so that its input is cut."""

    def __init__(self, function=None):
        super().__init__()
        self.first, self.function = nn.Conv2d(3, 4, 3, padding=1), function
        self.gain = nn.Parameter(torch.randn(4, 1, 1))

    def forward(self, x):
        return self.function(self.first(x) * self.gain)


def pair_of(module, cut):
    torch.use_deterministic_algorithms(device().type == "cpu")  # no probe, and soon settled
    deployed = arfuse.deploy(module.to(device(), torch.float64), cut)
    return copy.deepcopy(deployed), deployed


def image(*shape):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float64).to(device())


def generator_states():
    on_gpu = [torch.cuda.get_rng_state()] if device().type == "cuda" else []
    return [torch.get_rng_state(), *on_gpu]


def gradients(model):
    return [p.grad for p in model.parameters()]


def compare(alone, deployed, x, what="", first_rank=0):
    """Returns the kinds of collective that were inserted."""
    results = []
    for model in (alone, deployed):
        torch.manual_seed(first_rank if model is alone else dist.get_rank())
        model.zero_grad()
        given = x.clone().requires_grad_(x.is_floating_point())
        output = model(given)
        output = getattr(output, "logits", output)
        (output * image(*output.shape)).sum().backward()
        state = model.state_dict(), generator_states()
        results.append([output, given.grad, gradients(model), state])
    torch.testing.assert_close(*results[::-1], rtol=1e-8, atol=1e-8, msg=lambda m: f"{what}: {m}")
    return [(c.kind, c.operator) for c in deployed.info.collectives]


def gathers(collectives):
    return [name for kind, name in collectives if kind == "all-gather" and name != "the output"]
