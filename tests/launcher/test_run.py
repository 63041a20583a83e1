"""``arfuse run``: a script runs as under python, and its DDPs are fused."""

import json
import os
import re
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from torch_arfuse import Plan, cli

JOBS = Path(__file__).parents[1] / "jobs"
SCRIPT, TRAINERS = JOBS / "unchanged_script.py", JOBS / "unchanged_trainers.py"
RUN = "-m", "torch_arfuse", "run"
TORCHRUN = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
NO_DDP = "torch_arfuse: the script built no DistributedDataParallel, so nothing was fused\n"
ON_BOTH = pytest.mark.parametrize(
    "gpu", [pytest.param(False, id="gloo"), pytest.param(True, id="nccl", marks=pytest.mark.gpu)]
)
SELF_PORTRAIT = """
import multiprocessing, pickle, subprocess, sys
class Thing: pass
if __name__ == "__main__":
    print(__file__, __spec__ and __spec__.name, sys.argv, sys.path, sorted(globals()))
    print(sys.flags, sys.stdout.write_through, pickle.loads(pickle.dumps(Thing)))
    print([name for name in sys.modules if "torch" in name], sys.modules.get("sitecustomize"))
    subprocess.run([sys.executable, "-c", "import sys; print(sys.path)"], check=True)
    child = multiprocessing.Process(target=int)
    child.start(), child.join()
    if "--raise" in sys.argv:
        raise ValueError("the script's own")
    sys.exit(3)
"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def python(*arguments, **environment):
    """Return the status, stdout and stderr."""
    with subprocess.Popen(
        [sys.executable, *arguments],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, errors = process.communicate(timeout=300)
        except BaseException:
            os.killpg(process.pid, signal.SIGTERM)  # with the ranks that it has started
            raise
    return process.returncode, output, errors


def job(*arguments, gpu=False):
    """Return how often each line "model: planner" was printed, and our own lines."""
    if gpu and torch.cuda.device_count() < 2:
        pytest.skip("needs 2 GPUs")
    status, output, errors = python(*arguments, **({} if gpu else {"CUDA_VISIBLE_DEVICES": ""}))
    assert status == 0 and "cuda-standin: race" not in errors, output + errors
    lines = re.findall(r"^[\w ]+: \w+$", output, re.MULTILINE)
    return Counter(lines), "\n".join(re.findall(r"torch_arfuse: (.*)", errors))


def on_both_ranks(*lines):
    return Counter(lines * 2)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["sub/portrait.py", "--help", "-m", "--plan", "x", "--", "a b"], NO_DDP),
        (["-m", "sub.portrait", "--planner", "--raise"], ""),
    ],
)
def test_a_script_runs_as_under_python(tmp_path, arguments, said):
    for folder in ("sub", "site", "temporary"):
        Path(folder).mkdir()
    Path("sub/portrait.py").write_text(SELF_PORTRAIT)
    environment = {"TMPDIR": str(tmp_path / "temporary")}
    if said:
        Path("site/sitecustomize.py").touch()
        environment["PYTHONPATH"] = str(tmp_path / "site")
    status, output, errors = python("-u", *arguments, **environment)
    assert status == (3 if said else 1)
    assert python("-u", *RUN, *arguments, **environment) == (status, output, errors + said)
    assert not os.listdir("temporary")


def test_switched_off_it_changes_nothing():
    Path("portrait.py").write_text(SELF_PORTRAIT)
    Path("environment.py").write_text("import os; print(sorted(os.environ.items()))")
    for script in ("portrait.py", "environment.py"):
        assert python(*RUN, "--packing", script, ARFUSE="off") == python(script, ARFUSE="off")


def test_only_rank_0_says_that_there_was_no_ddp():
    Path("empty.py").touch()
    assert "no DistributedDataParallel on rank 0" in python(*RUN, "empty.py", RANK="0")[2]
    assert python(*RUN, "empty.py", RANK="1") == (0, "", "")


@pytest.mark.parametrize(
    ("arguments", "switch", "cause"),
    [
        (["missing.py"], "on", "there is no script 'missing.py'"),
        (["train.py"], "0", "ARFUSE must be 'on' or 'off', not '0'"),
        (["--planner=best", "train.py"], "on", "planner must be one of"),
        (["--wire-dtype=int8", "train.py"], "on", "wire_dtype must be"),
        (["--save-plan=a", "--save-report=./a", "train.py"], "on", "a file each"),
    ],
)
def test_bad_input_is_one_line_before_the_script_starts(monkeypatch, arguments, switch, cause):
    monkeypatch.setattr(os, "execve", lambda *arguments: pytest.fail("the script was started"))
    Path("train.py").touch()
    result = CliRunner().invoke(cli.main, ["run", *arguments], env={"ARFUSE": switch})
    assert result.exit_code == 1 and cause in result.output and result.output.count("\n") == 1


@pytest.mark.slow
@ON_BOTH
def test_every_ddp_is_fused_and_has_its_own_files(gpu):
    options = "--save-plan=out/plan.json", "--save-report=out/report.json"
    models, said = job(*TORCHRUN, *RUN, *options, SCRIPT, "many_models", gpu=gpu)
    assert models == on_both_ranks(
        *(f"{name}: optimal" for name in ("plain", "subclass", "alone", "short", "own step")),
        *("FusedDDP: size", "attached: size", "hooked: stock", "no init_sync: stock"),
    )
    tags = "", "-2", "-3", "-4", "-5", "-8", "-rank1-8"
    assert set(os.listdir("out")) == {f"{n}{tag}.json" for n in ("plan", "report") for tag in tags}
    assert Plan.load("out/plan-5.json").planner == "size"
    assert json.loads(Path("out/report.json").read_text())["groups"]
    assert said.count("with init_sync=False") == 1 and "built no" not in said
    assert re.search(r"stock DDP for Net, so it did not write \S+plan-6.json", said)
    assert re.search(r"before the planning of Net did, so it did not write \S+plan-9.json", said)

    options = "--plan=out/plan.json", "--save-report=again.html", "--wire-dtype=float32"
    models, said = job(*TORCHRUN, *RUN, *options, SCRIPT, "one_model", gpu=gpu)
    assert models == on_both_ranks("plain: optimal") and said.startswith("Running a saved plan")
    assert "<svg" in Path("again.html").read_text()


@pytest.mark.slow
def test_the_scripts_own_children_are_fused():
    models, said = job(*RUN, "--save-plan=plan.json", SCRIPT, "children")
    assert models == on_both_ranks("spawn: optimal", "fork: optimal", "forkserver: optimal")
    assert {path.name for path in Path().glob("plan*")} == {"plan.json", "plan-3.json"}
    assert said.count("ended before the planning") == 1 and "built no" not in said


@pytest.mark.slow
def test_with_a_rank_outside_the_launcher_all_stay_stock():
    models, said = job(*RUN, SCRIPT, "one_rank_outside")
    assert models == on_both_ranks("mixed: stock")
    assert (
        said == "running as stock DDP, because only some of its ranks were started by `arfuse run`"
    )


@pytest.mark.slow
def test_accelerates_regional_compilation():
    models, _ = job(*TORCHRUN, *RUN, "--save-plan=plan.json", SCRIPT, "regional")
    assert models == on_both_ranks("regional: optimal", "original: optimal", "attached: size")
    assert Plan.load("plan.json").measured and Plan.load("plan-2.json").planner == "size"


@pytest.mark.slow
@ON_BOTH
def test_trainer_and_accelerate(gpu):
    accelerate = "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"
    models, _ = job(*(accelerate if gpu else TORCHRUN), *RUN, TRAINERS, "hugging_face", gpu=gpu)
    assert models == on_both_ranks(
        "Trainer: optimal", "FusionCallback: size", "Accelerate: optimal"
    )


@pytest.mark.slow
@ON_BOTH
@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_lightnings_own_launchers(gpu, strategy):
    models, said = job(*RUN, "--save-report=report.txt", TRAINERS, strategy, gpu=gpu)
    assert models == on_both_ranks("Lightning: optimal") and "built no" not in said
    assert "kernels" in Path("report.txt").read_text()
