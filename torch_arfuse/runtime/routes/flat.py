"""The flat route: one allreduce over every rank."""

import torch.distributed as dist
from torch import Tensor


class FlatRoute:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group

    def launch(self, tensor: Tensor) -> dist.Work:
        # SUM of scaled values: AVG and PREMUL_SUM would rule out NVSwitch's in-network reduction.
        work: dist.Work = dist.all_reduce(tensor, group=self._group, async_op=True)
        return work
