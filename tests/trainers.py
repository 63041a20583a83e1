"""A sharded optimizer trained side by side with stock DDP and the plain optimizer."""

import contextlib
from unittest import mock

import torch

import torch_arfuse as arfuse
from torch_arfuse.planning import CostModel, Link
from twins import Twins, assert_close, batch, loss_of

# Both places that a gradient can have: DDP's ordinary copy, and a view of the bucket.
PLACES = {
    "copies": {"config": arfuse.Config(bucket_views=False)},
    "views": {"ddp": {"gradient_as_bucket_view": True}},
}


class Trainers:
    def __init__(
        self,
        module,
        kind=torch.optim.AdamW,
        groups=None,
        config=None,
        ddp=None,
        overlap=False,
        **defaults,
    ):
        torch.compiler.reset()  # once anything is compiled, nothing overlaps
        self.twins = Twins(module, config, **(ddp or {}))
        self.stock, self.fused = self.twins
        groups = groups or (lambda model: model.parameters())
        defaults.setdefault("lr", 0.01)
        self.plain = kind(groups(self.stock), **defaults)
        self.sharded = arfuse.ShardedOptimizer(
            self.fused, kind, groups(self.fused), overlap=overlap, **defaults
        )
        self.tolerance = 2e-4

    def __iter__(self):
        return iter(((self.stock, self.plain), (self.fused, self.sharded)))

    def backward(self, sync=True, **kwargs):
        x = batch()
        for model, _ in self:
            with contextlib.nullcontext() if sync else model.no_sync():
                loss_of(model(x, **kwargs)).backward()

    def step(self, **kwargs):
        for _, optimizer in self:
            optimizer.zero_grad()
        self.backward(**kwargs)
        self.update()

    def update(self):
        # Bandwidth is all that counts on this link, so each layer's weights travel on their own.
        cost = CostModel({"flat": Link.assumed(1e-9, 1e7)})
        with mock.patch("torch_arfuse.sharded.gather.probe", return_value=cost):
            for _, optimizer in self:
                optimizer.step()

    def train(self, steps, **kwargs):
        for _ in range(steps):
            self.step(**kwargs)

    def in_flight(self):
        """The number of weights that are still on their way. Looking waits for none."""
        weights = [p for group in self.sharded.param_groups for p in group["params"]]
        return sum(type(weight) is not torch.nn.Parameter for weight in weights)

    def assert_same_weights(self):
        for (name, ours), theirs in zip(
            self.fused.named_parameters(), self.stock.parameters(), strict=True
        ):
            assert_close(ours, theirs, name, max(self.tolerance, 4 * torch.finfo(ours.dtype).eps))
