"""Which optimizers can be sharded. No test could show that one is element-wise, so none is run."""

import functools
from collections.abc import Callable

from torch import optim

from ..compat.optim import has_hooks

ELEMENTWISE = (
    optim.ASGD,
    optim.Adadelta,
    optim.Adagrad,
    optim.Adam,
    optim.AdamW,
    optim.Adamax,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.Rprop,
    optim.SGD,
)
_UNSHARDABLE = {
    "Adafactor": "keeps statistics of whole rows and columns",
    "LBFGS": "searches along all parameters at once",
    "Muon": "orthogonalises whole matrices",
    "SparseAdam": "takes only sparse gradients",
}
_REPLACED = (
    "clip_grad_norm_",
    "clip_grad_value_",
    "full_state_dict",
    "load_state_dict",
    "state_dict",
    "zero_grad",
)
_INSTEAD = (
    "use it as a plain optimizer. If it only needs each parameter whole, torch's "
    "ZeroRedundancyOptimizer can shard it."
)


def check_class(factory: Callable[..., object], elementwise: bool) -> None:
    """Raise unless torch, or else the user, vouches for what ``factory`` builds."""
    while type(factory) is functools.partial:
        factory = factory.func
    if isinstance(factory, optim.Optimizer) or not callable(factory):
        raise TypeError(
            "ShardedOptimizer builds the optimizer itself: pass its class, such as "
            f"torch.optim.AdamW, not an instance of {type(factory).__name__}"
        )
    if not isinstance(elementwise, bool):
        raise TypeError(f"elementwise must be True or False, not {elementwise!r}")
    name = getattr(factory, "__name__", repr(factory))
    for known, reason in _UNSHARDABLE.items():
        if getattr(optim, known, None) in getattr(factory, "__mro__", ()):
            raise ValueError(
                f"{name} cannot be sharded, even with elementwise=True: it {reason}, so {_INSTEAD}"
            )
    if not elementwise and factory not in ELEMENTWISE:
        raise ValueError(
            f"{name} is not one of torch's own element-wise optimizers, so ShardedOptimizer cannot "
            "know that sharding it is right. Each rank would run it on a flat piece of every "
            "parameter. That is right only if each element's update depends on nothing but that "
            "element's value, gradient and state, the hyperparameters and the step count. It is "
            "wrong, with no error, if the optimizer uses a shape, or a norm, mean or other "
            "statistic of several elements, as LAMB, LARS, Prodigy and D-Adaptation do. If "
            f"{name} is element-wise, pass elementwise=True to ShardedOptimizer, or to "
            f"FusionCallback under Hugging Face's Trainer. If it is not, {_INSTEAD}"
        )


def check_instance(optimizer: object) -> None:
    """Raise if the optimizer has behaviour of its own that ShardedOptimizer would bypass."""
    kind = type(optimizer)
    if not isinstance(optimizer, optim.Optimizer):
        raise TypeError(f"ShardedOptimizer needs a torch.optim.Optimizer, not a {kind.__name__}")
    check_class(kind, elementwise=True)
    for name in _REPLACED:
        method = getattr(optimizer, name, None)
        if getattr(method, "__func__", method) is not vars(optim.Optimizer).get(name):
            raise TypeError(
                f"{kind.__name__} has its own {name}(), which ShardedOptimizer could not call, "
                "because no rank holds the whole state or gradients. Use it as a plain optimizer."
            )
    if has_hooks(optimizer):
        raise TypeError(
            f"this {kind.__name__} comes with hooks, which would see only one rank's shares: "
            "register them on the ShardedOptimizer"
        )
