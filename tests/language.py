"""A small language model with many ways to use its table, and a count of the bytes sent."""

import contextlib
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_arfuse as arfuse
from ranks import assert_same_on_every_rank, device
from torch_arfuse import compat
from torch_arfuse.lifecycle.codes import Codes
from torch_arfuse.lifecycle.trial import Trial
from torch_arfuse.planning import CostModel, Link, Parameter
from torch_arfuse.trace import describe
from twins import WIDTH, Twins, mlp

ROWS = 1001
TABLE_BYTES = ROWS * WIDTH * 4


class Language(nn.Module):
    def __init__(self, tied, table=nn.Embedding, **table_options):
        super().__init__()
        self.table = table(ROWS, WIDTH, **table_options)
        self.body = mlp(2)
        self.head = nn.Linear(WIDTH, ROWS if tied else 7)
        if tied:
            self.head.weight = self.table.weight

    def forward(self, tokens, lookups=1, head=True, read=False, recompute="", reentrant=False):
        def run(name, x):
            part = getattr(self, name)
            return checkpoint(part, x, use_reentrant=reentrant) if name in recompute else part(x)

        x = torch.ones(*tokens.shape, WIDTH, device=tokens.device, dtype=self.head.bias.dtype)
        for shift in range(lookups):
            x = x + run("table", (tokens + shift) % ROWS)
        if read:
            x = x + self.table.weight[500:510].mean(0)
        x = run("body", x)
        return run("head", x) if head else x


def tokens(count=12):
    return torch.randint(ROWS, (2, count // 2), device=device())


def rows_plan(module, tied, dense_part_before=0):
    """Each parameter alone, from the last to the first, which is the table."""
    named = dict(module.named_parameters())
    table, *others = named
    groups = [arfuse.Group((name,)) for name in reversed(others)]
    groups.append(arfuse.Group((table,), "rows", dense_part_before if tied else None))
    parameters = {name: Parameter.of(describe(name, p)) for name, p in named.items()}
    return arfuse.Plan(tuple(groups), parameters, "index")


def twins_by_rows(module, tied, wire_dtype=None, dense_part_before=1, early=False, **kwargs):
    plan = rows_plan(module, tied, dense_part_before)
    config = arfuse.Config(plan=plan, wire_dtype=wire_dtype, same_backward=early)
    return Twins(module, config, **kwargs)


@contextlib.contextmanager
def slow_link(latency_s=1e-5):
    """Packing is not offered on it, so that it hides no other choice of the planner's."""

    def probe(peers, paths, *_):
        return CostModel(dict.fromkeys(paths, Link.assumed(latency_s, 1e6)))

    with (
        mock.patch("torch_arfuse.lifecycle.preparation.probe", probe),
        mock.patch.object(Codes, "weigh", lambda codes: codes.names.clear()),
    ):
        yield


def plans_win():
    return mock.patch.object(Trial, "of", return_value=Trial(8, 1.0, 0.0, 2.0))


@contextlib.contextmanager
def message_sizes():
    """The bytes of gradients that this rank puts into each collective on the model's group."""
    sizes = []

    def counting(collective, position):
        def call(*args, **kwargs):
            if args[position].dtype != torch.uint8:  # which says what rows will follow
                sizes.append(args[position].nbytes)
            return collective(*args, **kwargs)

        return call

    with (
        mock.patch.object(dist, "all_reduce", counting(dist.all_reduce, 0)),
        mock.patch.object(compat, "all_gather_single", counting(compat.all_gather_single, 1)),
    ):
        yield sizes


def run(twins, backward):
    """Compare ``backward(model)`` on both, and say where among the messages a whole table went."""
    seed = int(torch.randint(2**31, ()))
    for model in twins:
        torch.manual_seed(seed)
        with message_sizes() as sizes:
            backward(model)
    twins.assert_same_gradients()
    if (grad := twins.fused.module.table.weight.grad) is not None:
        assert_same_on_every_rank(grad.cpu().contiguous().view(torch.uint8).numpy().tobytes())
    return [index for index, size in enumerate(sizes) if size >= TABLE_BYTES // 2]
