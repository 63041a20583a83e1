"""DDP's private side: its reducer, its logger and its join state."""

import contextlib
import gc
import itertools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from .autograd import accumulator, trainable, will_run
from .handle import ReducerFollower, ReducerHandle
from .hook_order import HookOrder
from .reducer import Buckets, exact_reducer
from .rehearsal import reducer_fault
from .tracing import isolated

CommHook = Callable[[dist.GradBucket], Future[Tensor]]

# A new reducer times its first ten steps, which on CUDA makes the host wait for the device.
_STEPS_DDP_TIMES = 10
_OF_THE_REDUCER = ("reducer", "logger", "_has_rebuilt_buckets")
_LOGGED_ONCE = ("bucket_cap_bytes", "bucket_sizes", "initial_bucket_size_limits", "static_graph")
_UNSUPPORTED = ("skip_all_reduce_unused_params", "lazy_bucket_allocation")
_LOGGED_FLAGS = ("find_unused_parameters", "gradient_as_bucket_view")
_BUILT_WITH = (
    *(*_LOGGED_FLAGS, *_UNSUPPORTED, "process_group", "static_graph", "batched_grad_copy"),
    *("bucket_bytes_cap", "bucket_bytes_cap_default", "bucket_bytes_cap_list"),
)

_numbers = itertools.count()


class DdpInternals:
    """One DDP's reducer and join state. Holds the DDP weakly: its reducer holds our hook."""

    def __init__(self, ddp: DistributedDataParallel, built_at: int | None = None) -> None:
        """``built_at`` is ``next_hook_number()`` from before DDP was built, if that is known."""
        self.number = next(_numbers)
        """Orders the wrappers of a process. Ranks that share two have them in the same order."""
        self._reference = weakref.ref(ddp)
        self._shallow_copies = weakref.WeakSet([ddp])
        self.group: dist.ProcessGroup = ddp.process_group
        """The process group on which the present reducer sends."""
        self.parameters: list[Tensor]
        self.sparse: list[bool]
        self.parameters, self.sparse = ddp._build_params_for_reducer()
        names = {id(parameter): name for name, parameter in ddp.module.named_parameters()}
        self.names = [names[id(parameter)] for parameter in self.parameters]
        # Setting one of these attributes later does not reach DDP's reducer, so nor does it ours.
        self._built = {name: vars(ddp)[name] for name in _BUILT_WITH if name in vars(ddp)}
        logged = ddp._get_ddp_logging_data() if ddp.logger else {}
        self._built |= {name: bool(logged[name]) for name in _LOGGED_FLAGS if name in logged}
        self._is_kept = "reducer" in vars(ddp) and _is_kept(ddp)
        self._spare = ReducerHandle(HookOrder(self.parameters, built_at), int(self.has_run))
        self._has_taken_over = False

    @property
    def ddp(self) -> Any:
        """None once the DDP is gone."""
        ddp = self._reference()
        return next(iter(self._shallow_copies), None) if ddp is None else ddp

    @property
    def handle(self) -> ReducerHandle:
        """The DDP's own, or until it has one, the one that it will get."""
        reducer = getattr(self.ddp, "reducer", None)
        return reducer if isinstance(reducer, ReducerHandle) else self._spare

    @property
    def reducer(self) -> Any:
        """The real one. None if there is none."""
        reducer = getattr(self.ddp, "reducer", None)
        return reducer.present if isinstance(reducer, ReducerHandle) else reducer

    def take_over(self, follower: ReducerFollower) -> None:
        """Put the handle in the reducer's place, and tell ``follower`` how it is used."""
        if (handle := self.handle) is self._spare:
            handle.present, self.ddp.reducer = self.ddp.reducer, handle
            self._spare = ReducerHandle(HookOrder((), None), 0)  # only the DDP may hold a reducer
        if (original := original_of(self.ddp)) is not None:
            self._shallow_copies.add(original)
            self._share_reducer()
        handle.follower, self._has_taken_over = weakref.ref(follower), True

    def follow(self, ddp: DistributedDataParallel) -> None:
        """Go over to a shallow copy that is being used, such as regional compilation makes."""
        if ddp is not self._reference():
            self._shallow_copies.add(ddp)
            self._share_reducer()
            self._reference = weakref.ref(ddp)

    def _share_reducer(self) -> None:
        state = {} if self.ddp is None else vars(self.ddp)
        for other in self._shallow_copies:
            vars(other).update({name: state[name] for name in _OF_THE_REDUCER if name in state})

    @property
    def has_run(self) -> bool:
        return getattr(self.ddp, "_lazy_init_ran", False)

    @property
    def comm_hook_name(self) -> str:
        """The name of a hook that was registered through DDP, or nothing."""
        return self.ddp._get_ddp_logging_data().get("comm_hook", "") if self.ddp.logger else ""

    @property
    def lets_ranks_leave(self) -> bool:
        join = self.ddp._join_config
        return bool(join.enable and not join.throw_on_early_termination)

    @property
    def has_same_graph(self) -> bool:
        """Whether a subclass of ours knows that every rank runs the same backward."""
        return getattr(self.ddp, "_same_graph_on_every_rank", False)

    @property
    def views(self) -> bool:
        return bool(self._built["gradient_as_bucket_view"])

    @property
    def static_graph(self) -> bool:
        return bool(self._built["static_graph"])

    @static_graph.setter
    def static_graph(self, is_static: bool) -> None:
        self._built["static_graph"] = is_static

    @property
    def finds_unused(self) -> bool:
        return self._built["find_unused_parameters"] and not self.static_graph

    def with_earlier_logs(self, now: dict[str, Any]) -> dict[str, Any]:
        """Fill in DDP's logging data from what the loggers of earlier reducers knew."""
        before = self.handle.logged
        unset = (k for k, v in now.items() if ("_time" in k or k == "iteration") and v in (0, -1))
        kept = {key: before[key] for key in (*_LOGGED_ONCE, *unset) if key in before}
        return {**before, **now, **kept}

    def fixed_obstacle(self) -> str:
        """Say why this DDP's buckets cannot be replaced; empty if they can."""
        ddp = self.ddp
        if ddp._delay_all_reduce_all_params:
            return "every parameter is in delay_all_reduce_named_params"
        if not hasattr(ddp, "_lazy_init_ran"):
            return f"torch {torch.__version__} does not show whether a DDP has run"
        if ddp._use_python_reducer:
            return "torch.compile's Python reducer has no buckets"
        if ddp.mixed_precision is not None:
            return "mixed_precision is on"
        if ddp.is_multi_device_module or ddp.device_type not in ("cpu", "cuda"):
            return "the module is not on one CPU or CUDA device"
        for option in filter(self._built.get, _UNSUPPORTED):
            return f"{option} is on"
        if any(hasattr(parameter, "_in_backward_optimizers") for parameter in self.parameters):
            return "an optimizer runs inside backward"
        built_for = ddp._get_ddp_logging_data()
        if (built_for["num_parameter_tensors"], built_for["total_parameter_size_bytes"]) != (
            len(self.parameters),
            sum(parameter.nbytes for parameter in self.parameters),
        ):
            return "the trainable parameters changed after DDP was built"
        if self._is_kept:
            return "something has kept its reducer; take model.reducer after fusing"
        if not reducer_fault() and self.handle.hook_order.ahead is None:
            return (
                "an AccumulateGrad node has a hook that may run before DDP's or after it; "
                "use FusedDDP, or register the hook after attach"
            )
        return self.late_obstacle() or reducer_fault()

    def late_obstacle(self) -> str:
        """Name an obstacle among the settings that users may turn on after wrapping."""
        if getattr(self.ddp, "require_manual_backward_finalization", False):
            return "require_manual_backward_finalization is on"
        return "it was given a new reducer" if self.has_lost_handle else ""

    @property
    def has_lost_handle(self) -> bool:
        """Whether the DDP is gone, or the user has built it a reducer in place of ours."""
        return self._has_taken_over and self.handle is self._spare

    def register(self, hook: CommHook) -> None:
        dist._register_comm_hook(self.handle.present, hook, _call_hook)

    @property
    def has_rebuilt(self) -> bool:
        """Say whether DDP's forward has rebuilt the buckets that we last set."""
        return bool(self.ddp._has_rebuilt_buckets)

    def ddp_layout(self, ready: Iterable[str]) -> list[list[str]]:
        """Return the buckets that DDP's own reducer would end up with, given this ready order."""
        index = {name: index for index, name in enumerate(self.names)}
        order = [index[name] for name in dict.fromkeys((*ready, *self.names))]
        return [[self.names[index] for index in bucket] for bucket in self._buckets_for(order)]

    def _buckets_for(self, order: list[int]) -> Buckets:
        built = self._built
        cap = built["bucket_bytes_cap"]
        first = dist._DEFAULT_FIRST_BUCKET_BYTES if built["bucket_bytes_cap_default"] else cap
        caps = list(built.get("bucket_bytes_cap_list") or (first, cap))
        assign: Any = dist._compute_bucket_assignment_by_size
        if self.finds_unused:
            return list(reversed(assign(self.parameters, caps, self.sparse)[0]))
        return list(assign([self.parameters[i] for i in order], caps, self.sparse, order)[0])

    def set_buckets(
        self, buckets: Buckets, views: bool, group: dist.ProcessGroup, is_timed: bool
    ) -> None:
        """Replace the reducer by one that has exactly ``buckets``, and keeps them. Local.

        It has no comm hook, and is never a static one. Unless ``is_timed``, it skips what is left
        of the first steps, which DDP times.
        """
        ddp, self.group = self.ddp, group
        with self._replacing_reducer():
            reducer = exact_reducer(
                self.parameters,
                buckets,
                group,
                self.sparse,
                self.finds_unused,
                views,
                dict(enumerate(self.names)),
                self._built.get("batched_grad_copy", False),
            )
            ddp.logger = dist.Logger(reducer)
            reducer.set_logger(ddp.logger)
            ddp.logger.set_construction_data_and_log(
                type(ddp.module).__name__,
                ddp.device_ids or [],
                -1 if ddp.output_device is None else ddp.output_device,
                ddp.broadcast_buffers,
                any(isinstance(module, torch.nn.SyncBatchNorm) for module in ddp.module.modules()),
                False,
            )
            self.handle.replace(reducer)
        # Python must be the last to let go of the group. Only then does its end release the GIL,
        # which Gloo's threads may be waiting for.
        for holder in (reducer, ddp.logger):
            weakref.finalize(holder, id, group)
        for _ in range(max(self.handle.forwards, 0 if is_timed else _STEPS_DDP_TIMES)):
            reducer.prepare_for_forward()

    @contextlib.contextmanager
    def lending_bucket_memory(self) -> Iterator[None]:
        """Free the buckets of a new DDP for a while, if they are all its memory for gradients."""
        with contextlib.ExitStack() as stack:
            if self.views and not self.has_run:
                stack.enter_context(self._replacing_reducer())
                stack.callback(self._build_stock_reducer)
            yield

    def restore_stock_reducer(self) -> None:
        """Replace the reducer by the one that DDP starts with. Local."""
        with self._replacing_reducer():
            self._build_stock_reducer()

    def _build_stock_reducer(self) -> None:
        ddp, names = self.ddp, dict(enumerate(self.names))
        as_built = object.__new__(type(ddp))
        vars(as_built).update(vars(ddp), **self._built)
        as_built._ddp_init_helper(self.parameters, self.sparse, names, self.static_graph)
        self.group, ddp.logger = as_built.process_group, as_built.logger
        self.handle.replace(as_built.reducer)
        if self.static_graph:
            ddp._static_graph_delay_allreduce_enqueued = False
            as_built.reducer._set_static_graph()
            ddp.logger._set_static_graph()

    def resume_step(self, accumulating: bool, awaiting_backward: bool) -> None:
        """Tell a reducer that was replaced in the middle of a step what its predecessor knew."""
        if accumulating and self.finds_unused:
            for index, parameter in enumerate(self.parameters):
                if parameter.grad is not None:  # perhaps from a backward under no_sync
                    self.handle.present._autograd_hook(index)
        if awaiting_backward and self.finds_unused:
            _prepare_when_backward_begins(self.handle, self.parameters)
        elif awaiting_backward:
            self.handle.present.prepare_for_backward([])

    @contextlib.contextmanager
    def _replacing_reducer(self) -> Iterator[None]:
        """The accumulators carry users' hooks and the CUDA stream. ``HookOrder`` keeps them."""
        ddp, handle = self.ddp, self.handle
        # A rank that has joined sends the map as the last step left it. It starts uninitialised.
        used = handle.present._get_local_used_map() if self.finds_unused and self.has_run else 0
        counted = {k: v for k, v in self._logged().items() if k == "iteration"}
        if (
            handle.forwards and not handle.is_in_forward
        ):  # DDP would take the last step's times at the next forward
            ddp.logger.set_runtime_stats_and_log()
        handle.logged = self._logged() | counted
        ddp._has_rebuilt_buckets = False
        handle._remove_autograd_hooks()
        handle.present = ddp.logger = None  # first, so that its buckets can be freed
        self._share_reducer()
        try:
            # A reducer needs every parameter's accumulator, also of one that is frozen for now.
            with torch.no_grad(), trainable(self.parameters):
                yield
            if self.finds_unused:
                handle.present._get_local_used_map()[:] = used
        finally:
            self._share_reducer()

    def _logged(self) -> dict[str, Any]:
        return self.with_earlier_logs(self.ddp._get_ddp_logging_data())


def is_bypassed(ddp: DistributedDataParallel) -> bool:
    """Say whether a forward may reach this DDP's reducer without going through the DDP.

    Accelerate's regional compilation calls a shallow copy, which keeps the original as
    ``_orig_mod``. A copy would go on with the old reducer after we had replaced it.
    """
    own = [ddp, vars(ddp)]
    if (original := original_of(ddp)) is not None:
        own += [original, vars(original)]
    holders = (h for h in gc.get_referrers(ddp.reducer) if not any(h is ours for ours in own))
    if any(isinstance(h, DistributedDataParallel) or _is_ddp_state(h) for h in holders):
        return True
    bound_to = getattr(vars(ddp).get("forward"), "__self__", ddp)
    return isinstance(bound_to, DistributedDataParallel) and bound_to is not ddp


def original_of(ddp: DistributedDataParallel) -> DistributedDataParallel | None:
    """Return the DDP of which Accelerate's regional compilation has made this shallow copy."""
    return vars(ddp).get("_orig_mod")


def _prepare_when_backward_begins(handle: ReducerHandle, parameters: list[Tensor]) -> None:
    """Forward's outputs are gone, so let the backward itself show which parameters it uses."""
    nodes, reference = list(map(accumulator, parameters)), weakref.ref(handle)

    @isolated
    def prepare(_: object) -> None:
        while hooks:
            hooks.pop().remove()
        with torch.enable_grad():
            used = [p.view_as(p) for p, n in zip(parameters, nodes, strict=True) if will_run(n)]
        if alive := reference():
            alive.present.prepare_for_backward(used)

    hooks = [node.register_prehook(prepare) for node in nodes]


def _is_kept(ddp: DistributedDataParallel) -> bool:
    """Say whether the user holds DDP's real reducer, by comparing with a toy that nobody holds."""
    state, original = vars(ddp), original_of(ddp)
    toy = [object()] * (1 + (original is not None and original.reducer is ddp.reducer))
    is_real = not isinstance(ddp.reducer, ReducerHandle)
    return is_real and sys.getrefcount(state["reducer"]) != sys.getrefcount(toy[0])


def _is_ddp_state(holder: object) -> bool:
    return isinstance(holder, dict) and "require_backward_grad_sync" in holder


@isolated
def _call_hook(hook: CommHook, bucket: dist.GradBucket) -> Future[Tensor]:
    return hook(bucket)
