"""Several NCCL ranks on one GPU, which take turns on it. That serves tests, and no step's time."""

import os

# NCCL refuses two ranks on one GPU unless it takes them for two hosts.
_SETTINGS = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
    "NCCL_P2P_DISABLE": "1",
    "NCCL_SHM_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_RAS_ENABLE": "0",
}


def share_gpu(rank: int) -> None:
    """Call this before the process first uses NCCL."""
    os.environ.update(_SETTINGS, NCCL_HOSTID=f"rank{rank}")
