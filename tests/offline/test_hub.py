"""``arfuse plan hf:...``, and build functions that call ``from_pretrained``, with no weights."""

import json
import os
import subprocess
import sys

import pytest
from planned import error_line, figures

pytestmark = pytest.mark.slow

SMALL = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 99}
BOTH_HALVES = {"encoder_layers": 1, "decoder_layers": 1, "d_model": 64, "vocab_size": 99}
EXPERTS = {"num_key_value_heads": 2, "intermediate_size": 64}
GPT2 = {"model_type": "gpt2", "n_embd": 64, "n_layer": 1, "n_head": 2, "n_positions": 32}
TEXT = "--batch", 2, "--seq", 16


def saved(folder, **config):
    (folder / "config.json").write_text(json.dumps(config))
    return f"hf:{folder}"


def gradient_bytes(data):
    return sum(group["size_bytes"] for group in data["groups"])


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("GPT2LMHeadModel", GPT2),
        ("BertForMaskedLM", {"model_type": "bert", **SMALL}),
        ("BertForSequenceClassification", {"model_type": "bert", **SMALL}),
        ("BartForConditionalGeneration", {"model_type": "bart", **BOTH_HALVES}),
        ("MixtralForCausalLM", {"model_type": "mixtral", **SMALL, **EXPERTS}),
        ("ViTForImageClassification", {"model_type": "vit", "image_size": 32, **SMALL}),
    ],
)
def test_the_gradients_are_the_real_models(tmp_path, name, config):
    import transformers as hf

    target = saved(tmp_path, architectures=[name], **config)
    data = figures(target, *(TEXT[:2] if "Image" in name else TEXT), "--device", "4090")
    real = getattr(hf, name)(hf.AutoConfig.from_pretrained(tmp_path))
    planned = [name for group in data["groups"] for name in group["params"]]
    assert sorted(planned) == sorted(dict(real.named_parameters()))
    assert gradient_bytes(data) == 4 * real.num_parameters()
    assert name in data["assumptions"]["model"] and "typical" in data["assumptions"]["packing"]


def test_the_weights_have_the_dtype_of_training(tmp_path):
    def size_bytes(stored, *options):
        return gradient_bytes(figures(saved(tmp_path, dtype=stored, **GPT2), *TEXT, *options))

    wide = size_bytes("float32")
    assert size_bytes("bfloat16") == size_bytes("float32", "--dtype", "bfloat16") == wide / 2
    assert size_bytes("bfloat16", "--autocast") == size_bytes("float16") == wide


def test_a_slow_link_is_packed(tmp_path):
    target = saved(tmp_path, **GPT2 | {"n_embd": 1024, "vocab_size": 99})
    data = figures(target, *TEXT, "--autocast", "--device", "4090", "--bus-gbps", 8)
    assert data["baselines"]["ddp"] > 1.5 * data["predicted_step_s"]
    assert "packed" in {group["encoding"] for group in data["groups"]}


@pytest.mark.parametrize(("gpus", "path"), [(1, "flat"), (4, "two-level"), (8, "two-level")])
def test_several_gpus_on_a_host_pack_on_the_two_level_path(tmp_path, gpus, path):
    target = saved(tmp_path, **GPT2 | {"n_embd": 1024, "vocab_size": 99})
    cluster = "--device", "4090", "--nodes", 2, "--gpus", gpus, "--network-gbps", 10
    data = figures(target, *TEXT, "--autocast", *cluster)
    assert data["baselines"]["ddp"] > 1.2 * data["predicted_step_s"]
    assert {group["path"] for group in data["groups"] if group["encoding"] == "packed"} == {path}


@pytest.mark.parametrize(
    ("config", "arguments", "message"),
    [
        (GPT2, TEXT[2:], "needs --batch"),
        (GPT2, TEXT[:2], "needs --seq"),
        (GPT2, ("--batch", 1, "--seq", 33), "exceeds the 32 positions"),
        (GPT2, (*TEXT, "--image-size", 8), "--image-size has no effect"),
        ({"model_type": "resnet"}, TEXT, "--seq has no effect"),
        ({"model_type": "whisper"}, TEXT, "write a function"),
        ({"model_type": "abacus"}, TEXT, "cannot read the configuration"),
        (GPT2 | {"quantization_config": {"quant_method": "gptq"}}, TEXT, "quantized"),
    ],
)
def test_what_it_cannot_do_gets_one_line(tmp_path, config, arguments, message):
    assert message in error_line(saved(tmp_path, **config), *arguments)


def test_what_is_missing_gets_one_line(tmp_path, monkeypatch):
    assert "has no config.json" in error_line(f"hf:{tmp_path}", *TEXT)
    assert "no such folder" in error_line(f"hf:{tmp_path}/none", *TEXT)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "out of reach" in error_line("hf:nobody/nothing", *TEXT)
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install transformers" in error_line(saved(tmp_path, **GPT2), *TEXT)


def test_a_repositorys_code_is_not_run(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    assert "never runs" in error_line(saved(tmp_path, model_type="own", auto_map=own), *TEXT)
    figures(saved(tmp_path, auto_map=own, **GPT2), *TEXT)
    assert not (tmp_path / "ran").exists()


def test_from_pretrained_needs_no_weights(tmp_path):
    expected_bytes = gradient_bytes(figures(saved(tmp_path, **GPT2), *TEXT)) / 2
    (tmp_path / "mine.py").write_text(
        "import torch\n"
        "def build(name='AutoModelForCausalLM'):\n"
        "    import transformers\n"
        f"    model = getattr(transformers, name).from_pretrained({str(tmp_path)!r},"
        " dtype=torch.bfloat16, device_map='cuda')\n"
        "    return model, torch.zeros(2, 16, dtype=torch.long)\n"
        "def by_class():\n"
        "    return build('GPT2LMHeadModel')\n"
    )
    assert gradient_bytes(figures(f"{tmp_path}/mine.py:by_class")) == expected_bytes
    # A new process has not imported transformers before the function does.
    command = [sys.executable, "-m", "torch_arfuse", "plan", f"{tmp_path}/mine.py:build", "--json"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.check_output(command, env=environment, timeout=120)
    assert gradient_bytes(json.loads(output)) == expected_bytes
