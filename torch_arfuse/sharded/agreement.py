"""Checking that the ranks hold the same optimizer, before a collective relies on it."""

import contextlib
import numbers
import uuid
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import compat
from ..checksum import checksums
from ..comm.peers import Peers
from .gradient_guard import PartlyReduced


class RankCheck:
    def __init__(self, peers: Peers, names: Mapping[int, str]) -> None:
        """``names`` is by the parameter's id. A collective."""
        self._peers, self._names = peers, names
        self._key, self._calls = peers.broadcast(f"arfuse/sharded/{uuid.uuid4()}"), 0

    @contextlib.contextmanager
    def on_every_rank(self, optimizer: Optimizer) -> Iterator[dict[str, Any]]:
        """Raise on all ranks if any fails in the body, or if they differ. A collective.

        They compare their groups' parameters, and whatever the body adds to the dict.
        """
        facts: dict[str, Any] = {}
        failure = None
        try:
            yield facts
            facts = self._parameters(optimizer) | facts
        except Exception as error:
            failure = error
        everyone = self._peers.unanimous(facts, failure, ValueError, TypeError)
        for rank, theirs in enumerate(everyone):
            for what in everyone[0] | theirs:
                if (first := everyone[0].get(what)) != theirs.get(what):
                    raise ValueError(
                        "every rank must give ShardedOptimizer the same parameters, the same "
                        f"settings and the same edits to them, but ranks 0 and {rank} differ in "
                        f"{what}: {first!s:.200} and {theirs.get(what)!s:.200}"
                    )

    def differing(
        self, method: str, optimizer: Optimizer, weights: Sequence[Tensor], with_gradients: bool
    ) -> list[Tensor]:
        """Return the weights whose checksums differ, and raise if the groups do. A collective.

        With ``with_gradients``, a gradient that was not reduce-scattered counts with its weight.
        """
        peers = self._peers
        if peers.size == 1:
            return []
        on_device: list[Tensor] = []
        settings = _settings(optimizer, on_device.append)
        digest = zlib.crc32(repr([method, self._parameters(optimizer), settings]).encode())
        groups = [[torch.full((1,), digest, dtype=torch.int64, device=peers.device), *on_device]]
        for weight in weights:
            gradient = weight.grad if with_gradients else None
            is_whole = gradient is not None and not isinstance(gradient, PartlyReduced)
            groups.append([weight, gradient] if is_whole else [weight])  # type: ignore[list-item]
        own = checksums(groups)
        everyone = own.new_empty(peers.size * len(own))
        compat.all_gather_single(everyone, own, group=peers.group)
        sums = everyone.cpu().view(peers.size, -1)
        groups_differ, *differs = (sums != sums[0]).any(0).tolist()
        if groups_differ:
            with self.on_every_rank(optimizer) as facts:
                facts["the method that they call"] = method
                for index, group in enumerate(_settings(optimizer, Tensor.tolist)):
                    facts |= {f"param_groups[{index}][{k!r}]": v for k, v in group.items()}
        return list(compress(weights, differs))

    def wait_for_every_rank(self, method: str) -> None:
        """Meet through the store, so that a call on one rank pairs with no other collective."""
        peers, key = self._peers, f"{self._key}/{self._calls}"
        if peers.size == 1:
            return
        store = compat.store_of(peers.group)
        if store.add(key, 1) == peers.size:
            store.set(f"{key}/all", "")
        try:
            store.wait([f"{key}/all"], compat.timeout_of(peers.group, peers.device))
        except RuntimeError as error:
            store.add(key, -1)
            raise RuntimeError(
                f"{method} uses the weights or the state, of which each rank holds a share, and "
                "not every rank has called it. Call it on every rank, even if only one evaluates "
                "or saves."
            ) from error
        self._calls += 1

    def _parameters(self, optimizer: Optimizer) -> dict[str, Any]:
        return {
            f"the parameters of param_groups[{index}]": [
                self._names.get(id(p)) or ("frozen" if p.grad is None else "not reduced")
                for p in group["params"]
            ]
            for index, group in enumerate(optimizer.param_groups)
        }


def _settings(optimizer: Optimizer, read: Callable[[Tensor], Any]) -> list[dict[str, Any]]:
    """Return each group's hyperparameters as plain data. ``read`` gets those on the device."""

    def plain(value: Any) -> Any:
        if value is None or isinstance(value, (int, str)):
            return value
        if isinstance(value, float):
            return f"{value:.9g}"  # the hosts' maths libraries may differ in the last digits
        if isinstance(value, (tuple, list)):
            return list(map(plain, value))
        if isinstance(value, Tensor):
            return plain(value.tolist() if value.is_cpu else read(value))
        return plain(float(value)) if isinstance(value, numbers.Real) else type(value).__name__

    keys = sorted(optimizer.defaults)
    return [{key: plain(group.get(key)) for key in keys} for group in optimizer.param_groups]
