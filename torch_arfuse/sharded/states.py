"""The form of an optimizer's state: which entries have a value for each element of a parameter."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import compat
from ..compat.optim import step_without_hooks
from ..payloads.shares import padded_size
from .kinds import ELEMENTWISE

ParamGroup = dict[str, Any]
State = dict[str, Any]


def settings_of(group: Mapping[str, Any]) -> ParamGroup:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def share_size(parameter: Tensor, rank: int, ranks: int) -> int:
    size = padded_size(parameter, ranks)
    return max(0, min(size, parameter.numel() - rank * size))


def is_per_element(key: str, value: object, blank: State) -> bool:
    """Say whether an entry of a parameter's state has one value for each of its elements."""
    if not isinstance(value, Tensor):
        return False
    if key not in blank:
        return value.dim() > 0
    return isinstance(blank[key], Tensor) and blank[key].shape == (0,)


def blank_states(
    kind: type[Optimizer],
    groups: Sequence[ParamGroup],
    states: Mapping[int, State],
    sizes: Mapping[int, int],
    is_live: bool = True,
) -> dict[int, State]:
    """Return the entries of each parameter's state. Those with a value per element are empty.

    All tables are by the parameter's id. ``sizes`` has the number of elements that a state covers.
    One of torch's optimizers tells what it keeps. Any other is the user's code, which we do not
    run, so a parameter with no state yet gets the form of another in its group, if there is one.
    """
    found = {} if kind in ELEMENTWISE else _forms_of(states, sizes, is_live)
    blanks = {}
    for group in groups:
        parameters = [parameter for parameter in group["params"] if id(parameter) in sizes]
        usual = {p.dtype: found[id(p)] for p in parameters if found.get(id(p))}
        for parameter in parameters:
            if kind in ELEMENTWISE and parameter.dtype not in usual:
                usual[parameter.dtype] = _first_state(kind, settings_of(group), parameter)
            blanks[id(parameter)] = found.get(id(parameter)) or usual.get(parameter.dtype, {})
    return blanks


def _first_state(kind: type[Optimizer], settings: ParamGroup, like: Tensor) -> State:
    toy = torch.zeros(2, dtype=like.dtype, device=like.device)
    toy.grad = torch.zeros_like(toy)
    with torch.device("cpu"):
        optimizer = kind([{**copy.deepcopy(settings), "params": [toy]}])  # type: ignore[call-arg]
        step_without_hooks(optimizer)
    return {
        key: value[:0] if isinstance(value, Tensor) and value.dim() else value
        for key, value in optimizer.state[toy].items()
    }


def _forms_of(
    states: Mapping[int, State], sizes: Mapping[int, int], is_live: bool
) -> dict[int, State]:
    entries = [(p, key, value) for p in sizes for key, value in states.get(p, {}).items()]
    # For a parameter of one element, only the same entry of a larger one can tell.
    scalars = {"step"} | {
        key
        for p, key, value in entries
        if isinstance(value, Tensor)
        and ((value.numel() == 1 != sizes[p]) or (is_live and not value.dim()))
    }
    forms: dict[int, State] = {p: {} for p in sizes}
    for p, key, value in entries:
        if not isinstance(value, Tensor):
            fits = not compat.find_tensors(value)
        elif key in scalars and value.numel() == 1:
            fits = True
        else:
            fits = not is_live or value.shape == (sizes[p],)
            value = torch.empty(0, dtype=value.dtype, device=value.device)
        if not fits:
            raise TypeError(
                f"the optimizer's state {key!r} is neither a scalar nor one tensor with a value "
                "for each element, so its shares cannot be put together"
            )
        forms[p][key] = value
    return forms
