"""The work of one ATen operator, and a rough time for it."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.flop_counter import flop_registry

from ..compat import find_tensors


@dataclass(frozen=True)
class Roofline:
    flops_per_s: float
    bytes_per_s: float
    operator_s: float

    def time_s(self, flops: float, traffic_bytes: float) -> float:
        return self.operator_s + max(flops / self.flops_per_s, traffic_bytes / self.bytes_per_s)


def roofline(device_type: str) -> Roofline:
    """Fixed figures, so that estimates repeat: a data-centre GPU, or one CPU core."""
    return Roofline(150e12, 1.5e12, 5e-6) if device_type == "cuda" else Roofline(80e9, 15e9, 10e-6)


def is_view(node: fx.Node) -> bool:
    return getattr(node.target, "is_view", False) or _name(node) == "_unsafe_view"


def is_cast(node: fx.Node) -> bool:
    return _name(node) == "_to_copy"


def is_sum(node: fx.Node) -> bool:
    return _name(node) == "add"


def is_lookup_backward(node: fx.Node) -> bool:
    return _name(node) == "embedding_dense_backward"


def indices_looked_up(node: fx.Node) -> int:
    if _name(node) != "embedding":
        return 0
    return int(math.prod(node.meta["val"].shape[:-1]))


def work(node: fx.Node) -> tuple[float, float] | None:
    """FLOPs and bytes of memory traffic; None for a node that runs no kernel."""
    if not _name(node) or is_view(node):
        return None
    args: Any
    kwargs: Any
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda arg: arg.meta.get("val"))
    result = node.meta.get("val")
    outputs = find_tensors(result)
    traffic_bytes = sum(map(_dense_bytes, [*find_tensors((args, kwargs)), *outputs]))
    if _name(node) == "embedding":  # reads only the rows that it returns
        return 0, 2 * _dense_bytes(outputs[0])
    if _name(node).startswith("_scaled_dot_product_flash_attention_for_cpu"):
        backward = _name(node).endswith("backward")
        query, key = args[backward : backward + 2]
        products = 5 if backward else 2
        return 2 * products * query.numel() * key.shape[-2], traffic_bytes
    if formula := flop_registry.get(getattr(node.target, "overloadpacket", None)):
        return formula(*args, **kwargs, out_val=result), traffic_bytes
    return sum(tensor.numel() for tensor in outputs), traffic_bytes


def _name(node: fx.Node) -> str:
    return str(getattr(getattr(node.target, "overloadpacket", None), "__name__", ""))


def _dense_bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.itemsize if tensor.layout == torch.strided else 0
