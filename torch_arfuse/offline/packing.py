"""What packing typically costs and saves, for planning with no gradients to measure."""

import math

from ..kernels.packing import DTYPES
from ..planning import BackwardGraph
from ..planning.cost import EncodingCost
from ..planning.unmeasured import HOST_WAIT_S
from ..trace import dtype_name

# Bits for each value. docs/packing.md has the measurements; sums of over four are extrapolated.
_OWN_BITS = {"16-bit": 11.5, "fp32": 27.5}
_SUM_OF_TWO_BITS, _BITS_FOR_EACH_DOUBLING = 14.7, 1.7
_BANDWIDTH_REACHED = 0.1  # by packing and by unpacking; an assumption, since no GPU has run them


def typical_packing(
    graph: BackwardGraph, ranks: int, autocast: bool, memory_bytes_per_s: float
) -> EncodingCost:
    summed_bits = _SUM_OF_TWO_BITS + _BITS_FOR_EACH_DOUBLING * math.log2(max(1, ranks / 2))
    narrow_bits = (_OWN_BITS["16-bit"] + (summed_bits if ranks > 2 else _OWN_BITS["16-bit"])) / 2
    shares = {}
    for gradient in graph.gradients:
        # Autocast leaves the gradients of norms, biases and tables with all of their bits.
        is_narrow = autocast and len(gradient.shape) > 1 and not gradient.lookups
        bits = narrow_bits if is_narrow else _OWN_BITS["fp32"]
        shares[gradient.name] = (
            bits / 32 if gradient.dtype == "float32" else _OWN_BITS["16-bit"] / 16
        )
    s_per_byte = (2 if ranks == 2 else 3) / (memory_bytes_per_s * _BANDWIDTH_REACHED)
    return EncodingCost(
        {}, s_per_byte, frozenset(map(dtype_name, DTYPES)), shares, step_s=HOST_WAIT_S
    )
