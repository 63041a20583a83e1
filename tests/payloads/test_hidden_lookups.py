"""A look-up that is compiled or checkpointed still sends only its rows, on either device."""

import contextlib
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_arfuse as arfuse
from language import ROWS, TABLE_BYTES, Language, message_sizes, run, tokens, twins_by_rows
from ranks import on_ranks
from twins import SETTLES_WITHIN, WIDTH, Twins, loss_of

TIED = pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
# Dynamo cuts a model that runs under DDP into regions, each with about a bucket of parameters.
REGIONS = {"bucket_cap_mb": 1e-3}


def plain(model):
    loss_of(model(tokens())).backward()


def accumulation(model):
    with model.no_sync():
        plain(model)
    plain(model)


@contextlib.contextmanager
def compiled(module, first_region_bytes=1000):
    try:
        with mock.patch.object(
            torch.distributed, "_DEFAULT_FIRST_BUCKET_BYTES", first_region_bytes
        ):
            yield module.compile(backend="aot_eager")
    finally:
        torch.compiler.reset()


def assert_few_bytes(twins, tied, backwards=(plain, accumulation)):
    """Apart from a tied table's dense part, a step sends a fraction of the table's bytes."""
    others = sum(p.nbytes for p in twins.fused.parameters()) - TABLE_BYTES
    run(twins, plain)  # the first step admits the plan
    for backward in backwards:
        for model in twins:
            model.zero_grad()
        whole = run(twins, backward)
        twins.fused.zero_grad()
        with message_sizes() as sizes:
            backward(twins.fused)
        assert len(whole) == tied
        assert 0 <= sum(sizes) - others - tied * TABLE_BYTES < TABLE_BYTES / 6


def sent_before_the_body(model):
    """Return the sizes of the messages that start before the first layer's backward."""
    model.zero_grad()
    early = []
    with (
        message_sizes() as sizes,
        model.module.body[2].weight.register_hook(lambda _: early.extend(sizes)),
    ):
        plain(model)
    return early


class Checkpointed(Language):
    def __init__(self, tied, reentrant):
        super().__init__(tied)
        self.reentrant = reentrant

    def forward(self, tokens):
        def block(x):
            return self.body(x + self.table(tokens))

        x = torch.ones(1, device=tokens.device, requires_grad=True)
        return self.head(checkpoint(block, x, use_reentrant=self.reentrant))


# DDP itself refuses a weight that is used both inside and outside a reentrant checkpoint.
@pytest.mark.parametrize(("tied", "reentrant"), [(False, False), (True, False), (False, True)])
@on_ranks(2, 3, gpu=True)
def test_checkpointed(tied, reentrant):
    twins = twins_by_rows(Checkpointed(tied, reentrant), tied, early=True)
    assert_few_bytes(twins, tied)
    assert (TABLE_BYTES in sent_before_the_body(twins.fused)) == tied


@TIED
@pytest.mark.parametrize("what", ["table", "module", "wrapper", "one region"])
@on_ranks(2, gpu=True)
def test_compiled(what, tied):
    module = Language(tied)
    twins = twins_by_rows(module, tied, early=True, **({} if what == "one region" else REGIONS))
    if what == "table":  # torch leaves its own modules alone unless something calls them
        module.table.forward = torch.compile(module.table.forward, backend="aot_eager")
    target = {"table": nn.Identity(), "wrapper": twins.fused}.get(what, module)
    with compiled(target, 2**20 if what == "one region" else 1000):
        assert_few_bytes(twins, tied)
        if what != "one region":
            assert (TABLE_BYTES in sent_before_the_body(twins.fused)) == tied


class TiedInForward(Language):
    """No second module has the weight, so only the gradients show that it is tied."""

    def __init__(self):
        super().__init__(tied=False)
        self.head = nn.Linear(WIDTH, WIDTH)

    def forward(self, tokens):
        return self.head(self.body(self.table(tokens))) @ self.table.weight.T


class LookedUpTwice(Language):
    def __init__(self):
        super().__init__(tied=False)

    def forward(self, tokens):
        return self.head(self.body(self.table(tokens)) + self.table((tokens + 1) % ROWS))


@pytest.mark.parametrize(
    ("kind", "tied"), [("untied", False), ("tied", True), ("in forward", True), ("twice", False)]
)
@on_ranks(2, gpu=True)
def test_planning_finds_out_whether_a_compiled_table_is_tied(kind, tied):
    make = {"in forward": TiedInForward, "twice": LookedUpTwice}.get(kind, lambda: Language(tied))
    twins = Twins(module := make(), arfuse.Config(route="rows"), **REGIONS)
    with compiled(module):
        for _ in range(SETTLES_WITHIN):
            if not twins.fused.fusion.settled:
                run(twins, plain)
                for model in twins:
                    model.zero_grad()
        (group,) = (group for group in twins.fused.fusion.plan.groups if group.route == "rows")
        assert (group.dense_part_before is not None) == tied
        assert_few_bytes(twins, tied, [plain])
