import pytest
import torch

import cuda_standin
from ranks import Pool


@pytest.fixture(scope="session")
def pools():
    pools = {backend: Pool(backend) for backend in ("gloo", "nccl")}
    yield pools
    for pool in pools.values():
        pool.close()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("standin") and not cuda_standin.is_active():
        pytest.skip("needs scripts/cuda-standin")
