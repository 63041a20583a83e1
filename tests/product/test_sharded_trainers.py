"""ShardedOptimizer under Lightning and Hugging Face's Trainer, in whole jobs."""

import pytest
from test_jobs import ON_BOTH, TESTS, torchrun

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("library", ["lightning", "transformers"])
@ON_BOTH
def test_clipping_checkpoints_and_resuming(library, gpu, tmp_path):
    job = TESTS / "jobs" / "sharded_trainers.py"
    assert torchrun(2, job, library, tmp_path, gpu=gpu).count(f"{library} agrees") == 2
