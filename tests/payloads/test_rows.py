"""The rows route gives DDP's gradients, with the same bits on every rank, whatever a step does."""

import contextlib
import gc
import random
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import cuda_standin
import torch_arfuse as arfuse
from language import ROWS, TABLE_BYTES, Language, message_sizes, run, tokens, twins_by_rows
from ranks import device, on_gpus, on_ranks
from twins import assert_close, loss_of

TIED = pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])


def plain(model, **kwargs):
    loss_of(model(tokens(), **kwargs)).backward()


def zero(twins, set_to_none=True):
    for model in twins:
        model.zero_grad(set_to_none)


def on_rank_1():
    return dist.get_rank() == 1


def penalty(model):
    loss = loss_of(model(tokens()))
    (loss + model.module.table.weight.square().mean() if on_rank_1() else loss).backward()


def penalty_before_forward(model):
    loss = model.module.table.weight.square().mean() if on_rank_1() else 0
    (loss + loss_of(model(tokens()))).backward()


def lookup_in_the_loss(model):
    (loss_of(model(tokens())) + loss_of(model.module.table(tokens()))).backward()


def two_forwards(model):
    (loss_of(model(tokens())) + loss_of(model(tokens()))).backward()


def dropped_forward(model):
    model(tokens())
    plain(model)


def accumulation(model):
    with model.no_sync():
        plain(model)
        plain(model)
    plain(model)


def gradient_of_the_output_first(model):
    loss = loss_of(model(tokens()))
    if on_rank_1():
        torch.autograd.grad(loss, model.module.table.weight, retain_graph=True)
        torch.autograd.grad(loss, model.module.head.bias, retain_graph=True)
    loss.backward()


def autocast(model):
    with torch.autocast(device().type, torch.bfloat16):
        loss = loss_of(model(tokens()).float()) + loss_of(model(tokens()).float())
    loss.backward()


def offloaded(model):
    with torch.autograd.graph.save_on_cpu():
        loss = loss_of(model(tokens()))
    loss.backward()


def gradient_changed_after_forward(model):
    weight = model.module.table.weight
    weight.grad = torch.zeros_like(weight)
    loss = loss_of(model(tokens()))
    weight.grad.data[900 + dist.get_rank()] += 1
    loss.backward()


def hooked(register):
    def backward(model):
        weight = model.module.table.weight
        loss = loss_of(model(tokens()))
        with register(weight) if on_rank_1() else contextlib.nullcontext():
            loss.backward()

    return backward


def add_to_row_3(tensor):
    tensor.data[3] += 1


def node_hook(model):
    def add(module, inputs, output):
        output.grad_fn.register_hook(lambda grads, _: (grads[0] + 1,))

    with model.module.table.register_forward_hook(add):
        plain(model)


# These need no dense fallback.
LEAN = {
    "plain": plain,
    "repeated": lambda model: plain(model, lookups=1 + 2 * on_rank_1()),
    "lengths": lambda model: loss_of(model(tokens(2 + 20 * dist.get_rank()))).backward(),
    "empty": lambda model: model(tokens(0 if on_rank_1() else 8)).sum().backward(),
    "two forwards": two_forwards,
    "dropped forward": dropped_forward,
    "accumulation": accumulation,
    "autocast": autocast,
    "grad first": gradient_of_the_output_first,
    "grad changed": gradient_changed_after_forward,
    "body recomputed": lambda model: plain(model, recompute="body head"),
    "reentrant": lambda model: plain(model, recompute="body", reentrant=True),
    "look-up in loss": lookup_in_the_loss,
    "table recomputed": lambda model: plain(model, recompute="table"),
    "offloaded": offloaded,
}
OTHERS = {
    "penalty": penalty,
    "penalty first": penalty_before_forward,
    "direct read": lambda model: plain(model, read=on_rank_1()),
    "hook": hooked(lambda w: w.register_hook(lambda grad: grad.clamp(-1e-4, 1e-4))),
    "negating hook": hooked(lambda w: w.register_hook(torch.neg)),
    "hook on data": hooked(lambda w: w.register_hook(add_to_row_3)),
    "late hook": hooked(
        lambda w: w.register_post_accumulate_grad_hook(lambda w: add_to_row_3(w.grad))
    ),
    "accumulator hook": hooked(
        lambda w: torch.autograd.graph.get_gradient_edge(w).node.register_prehook(
            lambda grads: add_to_row_3(grads[0])
        )
    ),
    "node hook": node_hook,
}


@TIED
@on_ranks(2, 3, gpu=True)
def test_every_kind_of_step(tied):
    for name, backward in (LEAN | OTHERS).items():
        twins = twins_by_rows(Language(tied), tied)
        for kind in (plain, backward, plain):
            zero(twins)
            try:
                whole = run(twins, kind)
                if kind is plain or name in LEAN:
                    assert whole == ([1] if tied else [])  # only the dense part, and early
            except AssertionError as error:
                raise AssertionError(name) from error


@TIED
@pytest.mark.parametrize("views", [True, False])
@on_ranks(2, 4, gpu=True)
def test_random_steps_with_branches_and_kept_gradients(tied, views):
    shared, own = random.Random(0), random.Random(dist.get_rank())
    twins = twins_by_rows(
        Language(tied),
        tied,
        dense_part_before=5 * views,  # the table's own group
        find_unused_parameters=True,
        **({} if views else {"gradient_as_bucket_view": False}),
    )
    for _ in range(40):
        options = {"lookups": own.choice([0, 1, 1, 2]), "head": own.random() < 0.7}
        options["read"] = own.random() < 0.1
        if shared.random() < 0.2:
            options["lookups"] = 0
        run(twins, lambda model, options=options: plain(model, **options))
        if (choice := shared.random()) < 0.6:
            zero(twins, set_to_none=choice < 0.4)


class Scaled(nn.Embedding):
    def forward(self, indices):
        return super().forward(indices) * 4


class Normalised(nn.Embedding):
    def forward(self, indices):
        return nn.functional.embedding(indices, self.weight / self.weight.norm())


@TIED
@on_ranks(2, gpu=True)
def test_every_kind_of_table(tied):
    options = [{"padding_idx": 0}, {"scale_grad_by_freq": True}, {"max_norm": 1.0}]
    modules = [Language(tied, **option) for option in options]
    modules += [Language(tied, Scaled), Language(tied, Normalised)]
    modules += [Language(tied).to(dtype) for dtype in (torch.float64, torch.bfloat16)]
    for module in modules:
        twins = twins_by_rows(module, tied)
        for _ in range(2):
            zero(twins)
            whole = run(twins, lambda model: loss_of(model(tokens() % 5)).backward())
            assert len(whole) == tied or isinstance(module.table, Normalised)


@TIED
@on_ranks(2, 3, gpu=True)
def test_a_narrow_wire(tied):
    twins = twins_by_rows(Language(tied), tied, torch.bfloat16, tolerance=0.03)
    for backward in (plain, penalty, accumulation):
        zero(twins)
        run(twins, backward)
    wide, sent_bytes = twins_by_rows(Language(tied), tied), []
    run(wide, plain)  # the first step admits the plan
    for model in (wide.fused, twins.fused):
        model.zero_grad()
        torch.manual_seed(dist.get_rank())
        with message_sizes() as sizes:
            plain(model)
        sent_bytes.append(sum(sizes))
    assert sent_bytes[0] == 2 * sent_bytes[1] > 0


@TIED
@pytest.mark.parametrize("divide_by_all", [True, False])
@on_ranks(3, gpu=True)
def test_join(tied, divide_by_all):
    twins = twins_by_rows(Language(tied), tied, find_unused_parameters=divide_by_all)
    seen = {}
    for model in twins:
        torch.manual_seed(dist.get_rank())
        seen[model] = []
        with model.join(divide_by_initial_world_size=divide_by_all):
            for step in range(4 * dist.get_rank()):
                model.zero_grad()
                (penalty if step in (1, 2) else plain)(model)
                seen[model].append(model.module.table.weight.grad.clone())
    for theirs, ours in zip(*seen.values(), strict=True):
        assert_close(ours, theirs, "table")


@TIED
@on_ranks(2, gpu=True)
def test_a_table_that_stays_crowded_is_soon_sent_only_once(tied):
    twins = twins_by_rows(Language(tied), tied)
    counts = []
    for backward in [penalty] * 16 + [plain] * 16:
        zero(twins)
        counts.append(run(twins, backward))
    assert sum(map(len, counts[:16])) == 16 + 5 * tied
    assert counts[-1] == ([1] if tied else [])


@on_ranks(2, gpu=True)
def test_a_hook_that_edits_the_dense_part_after_it_was_sent():
    twins = twins_by_rows(Language(True), True)

    def backward(model):
        node = torch.autograd.graph.get_gradient_edge(model.module.table.weight).node
        with node.register_prehook(lambda grads: add_to_row_3(grads[0])):
            plain(model, lookups=0)

    for _ in range(3):
        zero(twins)
        run(twins, backward)


@TIED
@on_ranks(2, 3, gpu=True)
def test_nan_infinity_and_negative_zero(tied):
    def edit(grad):
        grad = grad.clone()
        grad[3:8] = 0.0
        grad[3] = -0.0
        if on_rank_1():
            grad[4], grad[5, 0], grad[6, 1] = -0.0, torch.nan, torch.inf
        return grad

    twins = twins_by_rows(Language(tied), tied)
    for _ in range(3):
        zero(twins)
        x = tokens()
        for model in twins:
            with model.module.table.weight.register_hook(edit), message_sizes() as sizes:
                loss_of(model(x)).backward()
        theirs, ours = (model.module.table.weight.grad.cpu() for model in twins)
        torch.testing.assert_close(ours, theirs, equal_nan=True)
        assert theirs[3].signbit().all() and torch.equal(ours[3:5].signbit(), theirs[3:5].signbit())
    assert sum(size >= TABLE_BYTES // 2 for size in sizes) == tied


@on_ranks(2, gpu=True)
def test_negative_zeros_from_the_head_do_not_count_as_changes():
    def negative_zeros(module, inputs, output):
        transposed = output.grad_fn.next_functions[0][0].next_functions[2][0]
        transposed.register_prehook(lambda grads: (torch.full_like(grads[0], -0.0),))

    module = Language(True)
    module.head.register_forward_hook(negative_zeros)
    twins = twins_by_rows(module, True)
    for _ in range(3):
        zero(twins)
        whole = run(twins, plain)
    assert whole == [1]


@on_ranks(2, gpu=True)
def test_nothing_outlives_the_wrapper():
    twins = twins_by_rows(Language(True), True)
    run(twins, plain)
    weight = weakref.ref(twins.fused.module.table.weight)
    del twins
    gc.collect()
    assert weight() is None


@pytest.mark.standin
@TIED
@on_gpus(2, 3)
def test_the_host_waits_once_and_only_when_backward_has_been_launched(tied):
    twins = twins_by_rows(Language(tied), tied)
    for _ in range(3):
        run(twins, plain)
    zero(twins)
    loss, so_far = loss_of(twins.fused(tokens())), []
    twins.fused.module.table.weight.register_post_accumulate_grad_hook(
        lambda _: so_far.append(cuda_standin.counters()["host_syncs"])
    )
    before = cuda_standin.counters()["host_syncs"]
    with cuda_standin.counting() as counted:
        loss.backward()
    with cuda_standin.counting() as one_read:
        loss.detach().cpu()
    assert so_far == [before] and counted["host_syncs"] == one_read["host_syncs"] > 0


@TIED
@on_ranks(2)
def test_tables_go_dense_for_a_cuda_graph(tied):
    twins = twins_by_rows(Language(tied), tied)
    run(twins, plain)
    zero(twins)
    with mock.patch.object(arfuse.Fusion, "_capturing", True):
        assert run(twins, plain) == [len(twins.fused.fusion.plan.groups) - 1]
    assert "'rows' is ruled out: a CUDA graph" in twins.fused.fusion.plan.summary()


@on_ranks(2)
def test_a_plan_whose_table_cannot_go_by_rows():
    module = Language(False)
    module.table.weight = nn.Parameter(torch.randn(16, ROWS).T)
    with pytest.raises(arfuse.PlanError, match="not a real, contiguous matrix"):
        twins_by_rows(module, False)
    with pytest.raises(arfuse.PlanError, match="sparse gradient"):
        twins_by_rows(Language(False, sparse=True), False)
