"""Clipping gradients that exist only in shares."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import compat
from .gradient_guard import change_alike, clamp_
from .sharding import Sharding


def clip_by_global_norm_(
    sharding: Sharding,
    parameters: Sequence[Tensor],
    max_norm: float,
    norm_type: float,
    error_if_nonfinite: bool,
) -> Tensor:
    """Scale the mean gradients down to ``max_norm``, and return their norm. A collective.

    The host does not wait for the device, unless ``error_if_nonfinite``.
    """
    peers, norm_type = sharding.peers, float(norm_type)
    if not norm_type > 0:
        raise ValueError(f"norm_type must be positive, not {norm_type}")
    gradients = [p.grad for p in parameters if p.grad is not None]
    shares = [s for s in sharding.gradient_shares(gradients) if s is not None and len(s)]
    wide = any(parameter.dtype == torch.float64 for parameter in parameters)
    own = torch.zeros(1, dtype=torch.float64 if wide else torch.float32, device=peers.device)
    if shares:
        own += torch.nn.utils.get_total_norm(shares, norm_type)
    norms = own.new_empty(peers.size)
    compat.all_gather_single(norms, own, group=peers.group)
    norm: Tensor = torch.linalg.vector_norm(norms, norm_type)
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(f"the gradients' total norm of order {norm_type} is non-finite")
    if max_norm == math.inf:  # trainers ask for the norm in this way
        return norm
    factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    if gradients:
        change_alike(gradients, lambda tensors: compat.foreach_mul_(tensors, factor))
    return norm


def clip_by_value_(sharding: Sharding, parameters: Sequence[Tensor], limit: float) -> None:
    """Clamp each element of the mean gradients to ``[-limit, limit]``. Local."""
    gradients = [p.grad for p in parameters if p.grad is not None]
    sharding.gradient_shares(gradients)  # raises if they are not reduced
    for gradient in gradients:
        clamp_(gradient, float(limit))
