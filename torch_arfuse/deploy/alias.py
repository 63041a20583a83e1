"""A module that stands for the user's model."""

import copy
from typing import Any

from torch import nn

from .. import compat


class Alias(nn.Module):
    """Has the model's own parameters, buffers and children, under their own names."""

    module: nn.Module

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        vars(self).update({table: vars(model)[table] for table in compat.MODULE_TABLES})
        vars(self).update(module=model, training=model.training)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        """Copy the plain model: deploying takes all ranks, and copying may take just one."""
        return copy.deepcopy(self.module, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copy.copy, (self.module,)
