"""A sharded optimizer's state as torch.distributed.checkpoint takes it. See docs/sharding.md."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ..runtime.peers import Peers
from ..runtime.sharded.shares import share_of

VERSION = 1
VERSION_KEY = "arfuse_version"
"""In each parameter group, since torch's helpers keep nothing else beside the state."""
_STEPPED = "arfuse_stepped"

State = dict[str, Any]


class Translator:
    """Between one parameter's live state and its stored one. ``blank`` is from a rehearsal."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._mesh = DeviceMesh.from_group(peers.group, peers.device.type)

    def stored(self, state: State | None, parameter: Tensor, blank: State) -> State:
        """A load fills only the entries that exist, so a fresh optimizer must have them too."""
        from torch.distributed.tensor import DTensor, Shard  # slow to import

        size = len(self._share(parameter))
        stored = {_STEPPED: torch.tensor(bool(state), device="cpu")}
        for key, value in (state or copy.deepcopy(blank)).items():
            if _is_per_element(key, value, blank):
                value = DTensor.from_local(
                    value if state else value.new_zeros(size),
                    self._mesh,
                    [Shard(0)],
                    shape=torch.Size([parameter.numel()]),
                    stride=(1,),
                )
            stored[key] = value
        return stored

    def live(self, stored: State, name: str, parameter: Tensor, blank: State) -> State:
        if not stored.get(_STEPPED, True):
            return {}
        return {
            key: self._own(value, f"{key!r} of {name}", parameter)
            if _is_per_element(key, value, blank)
            else value
            for key, value in stored.items()
            if key != _STEPPED
        }

    def _own(self, value: Tensor, what: str, parameter: Tensor) -> Tensor:
        from torch.distributed.tensor import DTensor

        if value.numel() != parameter.numel():
            raise ValueError(
                f"the state is for another model: {what} has {value.numel()} elements, "
                f"and the parameter has {parameter.numel()}"
            )
        if not isinstance(value, DTensor):  # whole, as a plain optimizer stores it
            return self._share(value).clone()
        mesh, peers = value.device_mesh, self._peers
        place = mesh.size(), *(mesh.get_coordinate() or ())
        if value.dim() != 1 or place != (peers.size, peers.rank):
            raise ValueError(
                f"{what} is not the share of rank {peers.rank} of {peers.size}. Save and load "
                "through torch.distributed.checkpoint, which hands each rank its own."
            )
        return value.to_local()

    def _share(self, tensor: Tensor) -> Tensor:
        return share_of(tensor, self._peers.rank, self._peers.size)


def check_version(group: Mapping[str, Any]) -> None:
    """A plain optimizer's state has none."""
    if (version := group.get(VERSION_KEY, VERSION)) != VERSION:
        raise ValueError(
            f"the optimizer state has format version {version}, and this release reads version "
            f"{VERSION}; upgrade torch_arfuse"
        )


def by_number(states: Mapping[Any, State]) -> dict[Any, State]:
    """A load puts values that are not tensors under ``"3"``, beside the tensors under ``3``."""
    merged: dict[Any, State] = {}
    for key, state in states.items():
        merged.setdefault(int(key) if str(key).isdigit() else key, {}).update(state)
    return merged


def _is_per_element(key: str, value: object, blank: State) -> bool:
    if not isinstance(value, Tensor):
        return False
    if key not in blank:
        return value.dim() > 0
    return isinstance(blank[key], Tensor) and blank[key].shape == (0,)
