"""Configs from files, the version, and Lightning's registries."""

import dataclasses
import importlib
import importlib.metadata
import json
import pickle
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import yaml
from click.testing import CliRunner

import torch_arfuse as arfuse
from ranks import on_ranks
from torch_arfuse import cli
from twins import Twins, mlp

EVERY_FIELD = """
planner: optimal
plan: plan.json
wire_dtype: bf16
route: two-level
topology: [[0, 1], [2, 3]]
links: links.json
packing: off
bucket_views: true
same_backward: true
"""


def test_every_field_can_come_from_yaml_or_json():
    data = yaml.safe_load(EVERY_FIELD)
    assert set(data) == {field.name for field in dataclasses.fields(arfuse.Config)}
    config = arfuse.Config(**data)
    assert (config.wire_dtype, config.topology) == (torch.bfloat16, ((0, 1), (2, 3)))
    assert arfuse.Config(**json.loads(json.dumps(data))) == config == dataclasses.replace(config)


@pytest.mark.parametrize(
    ("dtype", "names"),
    [
        (torch.bfloat16, ["bfloat16", "torch.bfloat16", "bf16", "BF16"]),
        (torch.float16, ["float16", "torch.float16", "fp16", "half", "torch.half"]),
        (torch.float32, ["float32", "fp32", "float"]),
        (torch.float64, ["float64", "fp64", "double"]),
    ],
    ids=str,
)
def test_names_of_a_dtype_give_equal_configs(dtype, names):
    configs = {arfuse.Config(wire_dtype=name) for name in [*names, dtype]}
    assert [config.wire_dtype for config in configs] == [dtype]


@pytest.mark.parametrize("wrong", ["int8", "bfloat", "", "none", 16, False, ["bf16"], torch.int8])
def test_a_wrong_dtype_lists_the_choices(wrong):
    message = f"'bfloat16', 'bf16', 'float16'.* not {re.escape(repr(wrong))}"
    with pytest.raises(arfuse.ConfigError, match=message):
        arfuse.Config(wire_dtype=wrong)


@on_ranks(2)
def test_ranks_agree_however_they_spell_the_dtype():
    config = arfuse.Config(wire_dtype=["bf16", torch.bfloat16][dist.get_rank()])
    twins = Twins(mlp(), config, tolerance=0.05)
    twins.train()
    twins.backward()
    for parameter in twins.fused.parameters():
        assert torch.equal(parameter.grad, parameter.grad.bfloat16().float())


def test_the_command_the_distribution_and_the_changelog_have_one_version():
    changelog = Path(__file__).parents[2].joinpath("CHANGELOG.md").read_text()
    released = re.search(r"^## (\d\S*)", changelog, re.MULTILINE)[1]
    assert CliRunner().invoke(cli.main, "--version").stdout.split()[-1] == released
    assert importlib.metadata.version("torch-arfuse") == released


@pytest.mark.slow
@pytest.mark.parametrize(
    ("package", "fabric_package"),
    [("lightning", "lightning"), ("pytorch_lightning", "lightning_fabric")],
)
def test_one_import_registers_the_names_with_lightning(package, fabric_package):
    ours = importlib.import_module(f"torch_arfuse.integrations.{package}")
    for build, kind in (
        (importlib.import_module(package).Trainer, ours.FusedDDPStrategy),
        (importlib.import_module(fabric_package).Fabric, ours.FusedFabricStrategy),
    ):
        for suffix, finds in (("", None), ("_true", True), ("_false", False)):
            name = suffix and f"_find_unused_parameters{suffix}"
            strategy = build(strategy=f"arfuse{name}", accelerator="cpu", devices=2).strategy
            assert type(strategy) is kind
            assert strategy._ddp_kwargs.get("find_unused_parameters") is finds
        assert type(build(strategy="ddp", accelerator="cpu", devices=2).strategy) is not kind
        config = arfuse.Config(packing=False)
        assert pickle.loads(pickle.dumps(kind(config=config))).config == config
    with pytest.raises(ValueError, match="Sequential is not fused"):
        ours.FusedFabricStrategy().fusion_of(mlp())
