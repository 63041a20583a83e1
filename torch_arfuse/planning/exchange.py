"""The cost of a sum in a code, from the raw link's curve and what the path sends. No clock."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from .cost import CostModel, EncodingCost, PathCost
from .graph import Gradient
from .link import Link
from .unmeasured import HOST_WAIT_S

_CALL_S = 70e-6  # of the host, for each kernel or collective, as benchmarks/packing_host.py finds
_CAPACITY = 1.02  # of a message's size, on a GPU
_ON_THE_LINK_BYTES = 2**24  # of values at once: one chunk on a GPU, or eight on the CPU
_CHUNK_BYTES = {True: 2**24, False: 2**21}  # by whether it is on a GPU
_SIZES_BYTES = 2.0 ** np.arange(10, 41)


@dataclass(frozen=True)
class Hop:
    """One round of coded messages."""

    terms: int
    """How many ranks' gradients have been summed in the values that it carries."""
    load: float
    """Its bytes on the slowest link if nothing shrank, as a share of those of the raw sum."""
    encoded: float
    """The share of a group's values that one rank encodes for it."""
    decoded: float


@dataclass(frozen=True)
class Traffic:
    """What a path does to sum one chunk in a code."""

    hops: tuple[Hop, ...]
    kernels: int
    collectives: int
    plain_s_per_byte: float = 0.0
    """The time of its hops on faster links, which carry raw values."""
    sharers: int = 1
    """How many ranks each send one part of a chunk, which is so many times as large."""


@dataclass(frozen=True)
class Speed:
    """The times of a code's kernels, for each byte of values."""

    encode_s: float
    decode_s: float


@dataclass(frozen=True)
class Coding:
    """How far and how fast a code shrinks one model's gradients."""

    dtypes: frozenset[str]
    shares: Mapping[int, Mapping[str, float]]
    """By the number of terms in a sum, the share of each gradient's bytes that is left."""
    own: Speed
    """On one rank's values."""
    sums: Speed


def terms_of(traffic: Mapping[str, Traffic]) -> list[int]:
    """Return the numbers of terms for which ``Coding.shares`` must be known."""
    return sorted({1, *(hop.terms for path in traffic.values() for hop in path.hops)})


def mean_share(shares: Mapping[str, float], gradients: Sequence[Gradient]) -> float:
    """Return the share of all of the gradients' bytes. One that has no share stays whole."""
    total_bytes = sum(g.size_bytes for g in gradients)
    left_bytes = sum(g.size_bytes * shares.get(g.name, 1.0) for g in gradients)
    return left_bytes / total_bytes if total_bytes else 1.0


def priced(
    coding: Coding,
    traffic: Mapping[str, Traffic],
    raw: CostModel,
    gradients: Sequence[Gradient],
    on_gpu: bool,
) -> EncodingCost:
    """Price a code on each of the raw model's paths."""
    paths = {}
    capacity = _CAPACITY if on_gpu else 1.0
    for path, link in raw.links.items():
        own, hops = traffic[path], traffic[path].hops
        chunk_bytes = _CHUNK_BYTES[on_gpu] * own.sharers
        shares = {
            name: capacity * sum(hop.load * coding.shares[hop.terms][name] for hop in hops)
            for name in coding.shares[1]
        }
        speeds = [coding.own if hop.terms == 1 else coding.sums for hop in hops]
        encodes_s = [hop.encoded * speed.encode_s for hop, speed in zip(hops, speeds, strict=True)]
        decodes_s = [hop.decoded * speed.decode_s for hop, speed in zip(hops, speeds, strict=True)]
        coding_s = sum(encodes_s) + sum(decodes_s)
        calls_s = own.kernels * _CALL_S + own.collectives * max(_CALL_S, raw.launch_s)

        share = mean_share(shares, [g for g in gradients if g.name in shares])
        plain = min(1.0, own.plain_s_per_byte / link.s_per_byte)
        at_once_bytes = np.minimum(_SIZES_BYTES, _ON_THE_LINK_BYTES * own.sharers)
        sending_s = link.time_s(at_once_bytes * (plain + (1 - plain) * share))
        sending_s = sending_s * _SIZES_BYTES / at_once_bytes
        # Coding runs beside sending, except for the first chunk's start and the last one's end.
        ends_s = np.minimum(_SIZES_BYTES, chunk_bytes) * (encodes_s[0] + decodes_s[-1])
        times_s = np.maximum.accumulate(np.maximum(sending_s + ends_s, _SIZES_BYTES * coding_s))
        curve = Link(tuple((_SIZES_BYTES * share).tolist()), tuple(times_s.tolist()))
        paths[path] = PathCost(curve, shares, coding_s + calls_s / chunk_bytes, calls_s)
    return EncodingCost(coding.dtypes, coding.shares[1], paths, on_gpu * HOST_WAIT_S)
