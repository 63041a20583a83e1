"""The modes of the process do not reach our code."""

from unittest import mock

import pytest
import torch

import torch_arfuse as arfuse
from language import Language, tokens
from ranks import device, on_ranks
from torch_arfuse.compat import rehearsal
from twins import SMALL_GROUPS, TINY_BUCKETS, Twins, default_dtype, loss_of

PLANS = {
    "forced": arfuse.Config(planner=SMALL_GROUPS.planner, route="rows", packing=True),
    "default": arfuse.Config(),
}


MODES = {
    "bf16": lambda: default_dtype(torch.bfloat16),
    "fp64": lambda: default_dtype(torch.float64),
    "meta": lambda: torch.device("meta"),
    "own device": lambda: device(),
    "autocast": lambda: torch.autocast(device().type, torch.bfloat16),
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
    "anomaly": lambda: torch.autograd.set_detect_anomaly(True),
    "saved tensors": lambda: torch.autograd.graph.disable_saved_tensors_hooks("none here"),
}


@pytest.mark.parametrize("mode", MODES)
@on_ranks(3, gpu=(3,))
def test_a_mode_around_wrapping_and_backward(mode):
    rehearsal.reducer_fault.cache_clear()
    twins = Twins(Language(tied=True), fuse=False, **TINY_BUCKETS)
    for config in PLANS.values():
        with MODES[mode]():
            fusion = arfuse.attach(twins.fused, config)
        for _ in range(12):
            x = tokens()
            for model in twins:
                model.zero_grad()
                loss = loss_of(model(x))
                with MODES[mode]():
                    loss.backward()
            twins.assert_same_gradients()
        assert fusion.active and (config.route == "auto" or "packed" in fusion.plan.choices)
        assert fusion.plan is None or fusion.plan.measured
        with MODES[mode]():
            fusion.report(quiet=True)
            fusion.replan()
            fusion.close()


@pytest.mark.parametrize("plan", PLANS)
@on_ranks(2, gpu=True)
def test_dynamo_around_forward_and_backward_sees_none_of_our_code(plan):
    from torch._dynamo import convert_frame

    def step(model, x):
        model.zero_grad()
        loss_of(model(x)).backward()

    torch._dynamo.reset()
    twins = Twins(Language(tied=True), PLANS[plan])
    compiled, fusion = torch.compile(step, backend="eager"), twins.fused.fusion
    with mock.patch.object(convert_frame, "_compile", wraps=convert_frame._compile) as compiling:
        for _ in range(40):
            step(twins.stock, x := tokens())
            compiled(twins.fused, x)
            twins.assert_same_gradients()
    files = {call.args[0].co_filename for call in compiling.call_args_list}
    assert __file__ in files and not any("/torch_arfuse/" in name for name in files), files
    assert fusion.settled and fusion.plan.measured
