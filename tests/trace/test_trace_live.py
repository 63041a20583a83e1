"""Tracing a live job: the user's code runs as often as under stock DDP, with the same results."""

import copy
import functools
import gc
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import fx, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import torch_arfuse as arfuse
from language import Language, tokens, twins_by_rows
from ranks import on_ranks
from torch_arfuse.payloads.rows.tables import candidates
from torch_arfuse.trace import Tracer, describe, walk
from torch_arfuse.trace import tracer as walks
from twins import SMALL_GROUPS, WIDTH, Twins, batch, loss_of, mlp

SIDE_LOSSES, MASKS, GENERATORS, CALLS = [], {}, {}, []


@functools.lru_cache
def cached_mask(where):
    return torch.ones(WIDTH, WIDTH, device=where).tril()


class Stack(nn.Module):
    """Runs each layer through ``how(layer, x)``."""

    def __init__(self, how):
        super().__init__()
        self.layers, self.how = nn.ModuleList(mlp(1) for _ in range(4)), how

    def forward(self, x):
        x = self.layers[0](x)
        for layer in self.layers[1:]:
            CALLS.append(type(x))
            x = self.how(layer, x)
        return x


def side_loss(layer, x):
    SIDE_LOSSES.append(layer(x).square().mean())
    return layer(x)


def global_mask(layer, x):
    return layer(x) @ MASKS.setdefault("mask", torch.ones(WIDTH, WIDTH, device=x.device).tril())


def experts(layer, x):
    chosen = (x[:, 0] > 0).nonzero().flatten()
    return x.index_add(0, chosen, layer(x[chosen]))


def counted_hooks(layer, x):
    def unpack(packed):
        CALLS.append("unpack")
        return packed[0]

    with torch.autograd.graph.saved_tensors_hooks(lambda saved: [saved.detach()], unpack):
        return layer(x)


def recomputed(layer, x, reentrant):
    return checkpoint(lambda x: CALLS.append("block") or layer(x), x, use_reentrant=reentrant)


PROGRAMS = {
    "side loss": side_loss,
    "global mask": global_mask,
    "cached mask": lambda layer, x: layer(x) @ cached_mask(x.device),
    "python generator": lambda layer, x: layer(x) if GENERATORS["python"].random() < 0.6 else x,
    "numpy generator": lambda layer, x: layer(x) if GENERATORS["numpy"].random() < 0.6 else x,
    "dropout": lambda layer, x: nn.functional.dropout(layer(x)),
    "branch on data": lambda layer, x: layer(x if x.sum() > 0 else -x),
    "experts": experts,
    "saved-tensor hooks": counted_hooks,
    "checkpoint": functools.partial(recomputed, reentrant=False),
    "reentrant checkpoint": functools.partial(recomputed, reentrant=True),
}


def seeded_run(model):
    torch.manual_seed(dist.get_rank())
    GENERATORS.update(python=random.Random(0), numpy=np.random.default_rng(0))
    CALLS.clear()
    steps = []
    for _ in range(16):
        for clear in (SIDE_LOSSES.clear, MASKS.clear, cached_mask.cache_clear, model.zero_grad):
            clear()
        (loss_of(model(batch())) + sum(SIDE_LOSSES)).backward()
        steps.append([p.grad if p.grad is None else p.grad.tolist() for p in model.parameters()])
    return steps, list(CALLS)


@pytest.mark.parametrize("program", PROGRAMS)
@on_ranks(2, gpu=True)
def test_a_program_is_traced_and_equals_ddp_bit_for_bit(program):
    module = Stack(PROGRAMS[program])
    twins = Twins(module, SMALL_GROUPS, find_unused_parameters="generator" in program)
    with mock.patch.object(copy, "deepcopy", wraps=copy.deepcopy) as deepcopy:
        assert seeded_run(twins.fused) == seeded_run(twins.stock)
    assert not any(isinstance(call.args[0], nn.Module) for call in deepcopy.call_args_list)
    assert twins.fused.fusion.plan.traced
    graph = twins.fused.fusion.graph.fx
    assert isinstance(graph, fx.Graph) and "AddmmBackward0" in str(graph)
    graph.lint()


class Redirected(nn.Sequential):
    def training_step(self, x):
        del self.forward
        return {"loss": loss_of(self(x))}


@on_ranks(2)
def test_a_forward_that_is_replaced_for_one_call_as_by_lightning():
    twins = Twins(Redirected(*mlp()), SMALL_GROUPS)
    for _ in range(16):
        x = batch()
        for model in twins:
            model.module.forward = lambda x, module=model.module: module.training_step(x)
            model(x)["loss"].backward()
        twins.assert_same_gradients()
    assert twins.fused.fusion.plan.traced


@on_ranks(2)
def test_a_compiled_model_is_traced_and_compiled_once():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    module, runs = Stack(lambda layer, x: layer(x)), []
    for wrap in (DistributedDataParallel, functools.partial(arfuse.FusedDDP, config=SMALL_GROUPS)):
        torch.compiler.reset()
        graphs.clear()
        model = wrap(torch.compile(copy.deepcopy(module), backend=backend))
        runs.append((seeded_run(model), len(graphs)))
    assert runs[0] == runs[1] and model.fusion.plan.traced
    assert "CompiledFunctionBackward" in str(model.fusion.graph.fx)


@on_ranks(2)
def test_a_parameter_that_only_the_loss_uses_is_placed_where_it_is_observed():
    torch.use_deterministic_algorithms(True)
    module = mlp()
    module[0].scale = nn.Parameter(torch.ones(()))
    twins, x = Twins(module), batch()
    for model in twins:
        (loss_of(model(x)) * model.module[0].scale).backward()
    twins.assert_same_gradients()
    assert twins.fused.fusion.plan.traced
    assert twins.fused.fusion.graph.gradients[0].name == "0.scale"


@pytest.mark.parametrize("where", ["forward", "backward"])
@on_ranks(2, gpu=True)
def test_the_step_after_an_exception_is_the_one_traced(where):
    def fail(*_):
        raise ZeroDivisionError

    torch.use_deterministic_algorithms(True)
    twins, x = Twins(Language(tied=False)), tokens(12)
    for model in twins:
        with pytest.raises(ZeroDivisionError), model.no_sync():
            if where == "forward":
                with model.module.body.register_forward_hook(fail):
                    model(tokens(40))
            output = model(tokens(40))
            output.register_hook(fail)
            loss_of(output).backward()
        loss_of(model(x)).backward()
    twins.assert_same_gradients()
    assert twins.fused.fusion.graph.by_name["table.weight"].lookups == 12


def traced(module, *args):
    """Return the graph of one real step."""
    order = []
    for name, parameter in module.named_parameters():
        parameter.register_post_accumulate_grad_hook(lambda _, name=name: order.append(name))
    tracer = Tracer(module, [describe(*pair) for pair in module.named_parameters()], "cpu")
    tracer.before_forward(args, {})
    tracer.after_forward(output := module(*args))
    loss_of(output).backward()
    graph = tracer.graph(list(dict.fromkeys(order)))
    assert [g.name for g in graph.gradients] == list(dict.fromkeys(order))
    return graph


class Hidden(Language):
    def forward(self, tokens):
        def block(x):
            return self.body(x + self.table(tokens))

        return self.head(checkpoint(block, torch.ones(1, requires_grad=True), use_reentrant=True))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("hidden_by", ["compile", "checkpoint"])
def test_a_hidden_look_up_leaves_its_table_a_candidate_for_rows(hidden_by, tied):
    module = Hidden(tied) if hidden_by == "checkpoint" else Language(tied)
    if hidden_by == "compile":
        module.compile(backend="aot_eager")
    graph = traced(module, torch.zeros(2, 6, dtype=torch.long))
    assert not graph.untraced_because and candidates(dict(module.named_parameters()), graph) == {
        "table.weight": tied
    }
    assert graph.by_name["table.weight"].lookups == 12


def test_the_tracer_keeps_no_activation_alive():
    module, activations = mlp(), []
    module[1].register_forward_hook(lambda _, __, output: activations.append(weakref.ref(output)))
    tracer = Tracer(module, [describe(*pair) for pair in module.named_parameters()], "cpu")
    gc.disable()
    try:
        tracer.after_forward(module(torch.ones(4, WIDTH)))
        assert activations[0]() is None and not tracer.graph(()).untraced_because
    finally:
        gc.enable()


class Deep(nn.Module):
    def forward(self, x):
        for index in range(10_000):
            x = x.neg()
            if index == 9_000:
                self.state = x  # as an RNN's, it outlives the output
        return x


@pytest.mark.parametrize("walked_by", ["the tracer", "the tracer, which gives up", "a tied table"])
@on_ranks(2)
def test_a_deep_graph_equals_ddp_in_a_thread_with_a_small_stack(walked_by):
    torch.use_deterministic_algorithms(True)  # so that the first step ends with a plan
    module = Language(tied=True)
    module.body.append(Deep())
    twins = twins_by_rows(module, tied=True) if "table" in walked_by else Twins(module)

    def step(x):
        for model in twins:
            loss_of(model(x)).backward()
            del model.module.body[-1].state

    usual_bytes = threading.stack_size(2**18)
    try:
        limit = 8_000 if "gives up" in walked_by else walk.MAX_NODES
        with mock.patch.object(walk, "MAX_NODES", limit), ThreadPoolExecutor(1) as thread:
            thread.submit(step, tokens()).result()
    finally:
        threading.stack_size(usual_bytes)
    twins.assert_same_gradients()
    if "tracer" in walked_by:
        reason = "ValueError: the autograd graph has more than 8,000 nodes"
        assert twins.fused.fusion.graph.untraced_because == (reason if limit == 8_000 else "")


@pytest.mark.parametrize("rank", [0, 1])
@on_ranks(2)
def test_a_failure_of_the_walk_on_one_rank_does_not_stop_planning(rank):
    twins = Twins(mlp(), SMALL_GROUPS)
    broken = mock.Mock(side_effect=ZeroDivisionError("oops"))
    with mock.patch.object(walks, "Walk", broken if dist.get_rank() == rank else walks.Walk):
        twins.train(16)
    plan = twins.fused.fusion.plan
    assert len(plan.groups) > 1 and plan.traced == (rank != 0) != ("oops" in plan.summary())
