"""Whole jobs under torchrun. None calls close()."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from torch_arfuse.planning.profile import Profile

pytestmark = pytest.mark.slow
TESTS = Path(__file__).parent


def torchrun(ranks, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    environment = {"PYTHONPATH": str(TESTS.parent / "examples"), "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(
        [*command, f"--nproc-per-node={ranks}", *arguments],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_trainer_accelerate_and_lightning(tmp_path):
    assert torchrun(2, TESTS / "jobs" / "three_trainers.py", tmp_path).count("agrees") == 8


def test_restarts_resume_also_at_another_world_size(tmp_path):
    job = TESTS / "jobs" / "restart.py", tmp_path
    assert "resumed from 10 on 2 ranks" in torchrun(2, "--max-restarts=1", *job, "20")
    assert "resumed from 20 on 3 ranks" in torchrun(3, *job, "37")


def test_the_probe_command(tmp_path):
    path = tmp_path / "links.json"
    assert "flat: latency" in torchrun(
        2, "-m", "torch_arfuse", "probe", "--seconds=1", "--out", path
    )
    profile = Profile.load(path)
    assert (profile.ranks, profile.hosts, profile.device) == (2, 1, "cpu")
