"""What packing typically costs and saves, for planning with no gradients to measure."""

import math
from collections.abc import Iterable

from ..kernels.packing import DTYPES
from ..planning import BackwardGraph, Plan
from ..planning.exchange import Coding, Speed, mean_share
from ..trace import dtype_name
from .compute import Compute

# Bits for each value. docs/packing.md has the measurements; sums of over eight are extrapolated.
_BF16_BITS, _FP32_BITS = 11.4, 27.3
_SUM_OF_TWO_BITS, _BITS_FOR_EACH_DOUBLING = 14.5, 1.7
_MORE_FOR_FP16_BITS = 3  # of mantissa

# GB/s of values to encode, and to decode and add, on a simulated RTX 3070, and its memory's GB/s.
_OWN_GB_PER_S, _SUMS_GB_PER_S, _MEMORY_GB_PER_S = (152, 127), (92, 82), 448


def typical_packing(compute: Compute, terms: Iterable[int], autocast: bool) -> Coding:
    """Estimate the packed size of each gradient in sums of so many terms, and the speed."""
    scale = compute.memory_bytes_per_s / _MEMORY_GB_PER_S
    own, sums = (Speed(*(1 / (r * scale) for r in rs)) for rs in (_OWN_GB_PER_S, _SUMS_GB_PER_S))
    shares = {count: _shares(compute, count, autocast) for count in terms}
    return Coding(frozenset(map(dtype_name, DTYPES)), shares, own, sums)


def packing_assumption(graph: BackwardGraph, packing: Coding, plan: Plan) -> str:
    """Say how much the plan packs, and on what figures that was decided."""
    packed = sum(group.packed for group in plan.groups)
    return (
        f"{packed} of {len(plan.groups)} group(s) are packed. Packing is taken to leave "
        f"{mean_share(packing.shares[1], graph.gradients):.0%} of one rank's bytes, and more of a "
        "sum's. That is typical of other models' measured gradients; yours may differ. It is taken "
        f"to pack {1e-9 / packing.own.encode_s:.3g} GB/s and to unpack "
        f"{1e-9 / packing.own.decode_s:.3g}, which is scaled from a simulated GPU."
    )


def _shares(compute: Compute, terms: int, autocast: bool) -> dict[str, float]:
    more_bits = _MORE_FOR_FP16_BITS * compute.in_fp16
    summed_bits = _SUM_OF_TWO_BITS + _BITS_FOR_EACH_DOUBLING * math.log2(terms / 2)
    narrow_bits = min(_FP32_BITS, (_BF16_BITS if terms == 1 else summed_bits) + more_bits)
    shares = {}
    for gradient in compute.graph.gradients:
        # Autocast leaves the gradients of norms, biases and tables with all of their bits.
        is_narrow = autocast and len(gradient.shape) > 1 and not gradient.lookups
        if gradient.dtype == "float32":
            shares[gradient.name] = (narrow_bits if is_narrow else _FP32_BITS) / 32
        elif gradient.dtype in ("bfloat16", "float16"):
            shares[gradient.name] = (_BF16_BITS + more_bits) / 16
    return shares
