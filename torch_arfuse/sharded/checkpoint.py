"""A sharded optimizer's state as it is stored, in shares or whole. See docs/sharding.md."""

import copy
import copyreg
from collections.abc import Mapping
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from .. import compat
from ..comm.peers import Peers
from ..payloads.shares import share_of
from .states import State, is_per_element, share_size
from .updater import Updater

VERSION = 1
VERSION_KEY = "arfuse_version"
"""In each parameter group, since torch's helpers keep nothing else beside the state."""
STEPPED = "arfuse_stepped"


class Translator:
    """Converts a parameter's state between live and stored. ``blank`` is the state's form."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        # The name keeps DTensor's caches from taking it for an equal mesh of the user's.
        self._mesh = DeviceMesh.from_group(
            peers.group, peers.device.type, mesh_dim_names=("arfuse_shares",)
        )
        if peers.size > 1:
            vars(self._mesh)["arfuse_mark"] = _OnlyAShare

    def stored(self, state: State | None, parameter: Tensor, blank: State, whole: bool) -> State:
        """Return the state with this rank's shares as DTensors.

        A load fills only the entries that exist, so a fresh optimizer must have them too.
        """
        from torch.distributed.tensor import DTensor, Shard  # slow to import

        size = share_size(parameter, self._peers.rank, self._peers.size)
        stored = {STEPPED: torch.tensor(bool(state), device="cpu")}
        for key, value in (state or copy.deepcopy(blank)).items():
            if is_per_element(key, value, blank):
                if not state:
                    value = value.new_zeros(size)
                elif whole:
                    value = self._share(value)
                value = DTensor.from_local(
                    value,
                    self._mesh,
                    [Shard(0)],
                    shape=torch.Size([parameter.numel()]),
                    stride=(1,),
                )
            stored[key] = value
        return stored

    def live(self, stored: State, name: str, parameter: Tensor, blank: State) -> State:
        if not stored.get(STEPPED, True):
            return {}
        if stored.keys() == {STEPPED}:
            raise ValueError(
                f"the checkpoint has state for {name}, but torch.distributed.checkpoint loads "
                "only entries that exist, and this optimizer makes them in its first step. Load "
                "with get_state_dict and set_state_dict from "
                "torch.distributed.checkpoint.state_dict, which take that step."
            )
        return {
            key: self._own(value, f"{key!r} of {name}", parameter)
            if is_per_element(key, value, blank)
            else value
            for key, value in stored.items()
            if key != STEPPED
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
        return value.to_local().detach()

    def _share(self, tensor: Tensor) -> Tensor:
        return share_of(tensor, self._peers.rank, self._peers.size)


def check_version(group: Mapping[str, Any]) -> None:
    """Raise if the group's format version is unknown. A plain optimizer's state has none."""
    if (version := group.get(VERSION_KEY, VERSION)) != VERSION:
        raise ValueError(
            f"the optimizer state has format version {version}, and this release reads version "
            f"{VERSION}; upgrade torch_arfuse"
        )


def by_number(states: Mapping[Any, State]) -> dict[Any, State]:
    """Merge the keys ``3`` and ``"3"``: a load puts what is not a tensor under the latter."""
    merged: dict[Any, State] = {}
    for key, state in states.items():
        key = int(key) if str(key).isdigit() else key
        merged[key] = {**merged.get(key, {}), **state} if isinstance(state, Mapping) else state
    return merged


def whole_states(updater: Updater, outer: Optimizer) -> dict[Any, State]:
    """Gather each parameter's state to the CPU, one tensor at a time. A collective."""
    blanks = updater.agreed_blank_states(outer)
    gathered = {k: copy_to_cpu(v) for k, v in outer.state.items() if not isinstance(k, Tensor)}
    for parameter in updater.parameters_in(outer.param_groups).values():
        if parameter not in outer.state:
            continue
        gathered[parameter] = state = dict(outer.state[parameter])
        blank, whole = blanks[id(parameter)], id(parameter) in updater.whole
        for key, value in sorted(state.items()):
            if is_per_element(key, value, blank):
                flat = value if whole else updater.gather(value, parameter)
                # In the parameter's memory format, which fused optimizers rely on.
                with compat.without_subclass_hooks():
                    state[key] = torch.empty_like(parameter, dtype=flat.dtype, device="cpu")
                state[key].copy_(flat.view(parameter.shape))
            else:
                state[key] = copy_to_cpu(value)
    return gathered


def copy_to_cpu(values: Any) -> Any:
    """Return a deep copy in which every tensor is on the CPU."""
    return copy.deepcopy(compat.tree_map_only(Tensor, lambda t: t.detach().cpu(), values))


class _Unsavable(type):
    """The type of a mark that pickle refuses. A mark is a class, so every copy keeps it."""


class _OnlyAShare(metaclass=_Unsavable):
    """Marks the device mesh of the shares, so it stays with them through copies and moves."""


def _refuse_to_save(mark: _Unsavable) -> NoReturn:
    raise RuntimeError(
        "ShardedOptimizer.state_dict() holds only this rank's share of the state, so a file of it "
        "could not restore the optimizer. Either call optimizer.full_state_dict() on every rank "
        "and save its result on one, or save with torch.distributed.checkpoint on every rank."
    )


copyreg.pickle(_Unsavable, _refuse_to_save)
# An asynchronous torch.distributed.checkpoint may hand each rank's shares to a writing process.
ForkingPickler.register(_Unsavable, lambda mark: (bool, ()))
