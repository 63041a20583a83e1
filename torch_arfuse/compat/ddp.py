"""DDP's private side: its forward, its reducer and its join state."""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from .groups import backend_name

Buckets = list[list[int]]
"""Indices into the reducer's parameters."""
CommHook = Callable[[dist.GradBucket], Future[Tensor]]

# A new reducer times its first ten steps, which on CUDA makes the host wait for the device.
_STEPS_THAT_DDP_TIMES = 10


class InterceptedDDP(DistributedDataParallel):
    """DDP, with the points of its forward that we need under names of our own."""

    _same_graph_on_every_rank = False
    """Set by a subclass that knows that its ranks leave the same parameters unused."""

    def _before_forward(self) -> None:
        """DDP has not yet touched its reducer."""

    def _before_module(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """The inputs are on the module's device."""

    def _after_module(self, output: Any) -> None:
        """The wrapped module has returned."""

    def _before_new_group(self) -> None:
        """DDP is about to change its process group, and rebuild its buckets."""

    def _before_static_graph(self) -> None:
        """DDP is about to make its reducer a static one."""

    def _set_static_graph(self) -> None:
        self._before_static_graph()
        super()._set_static_graph()

    @torch._disable_dynamo(recursive=False)
    def _pre_forward(self, *inputs: Any, **kwargs: Any) -> Any:
        self._before_forward()
        inputs, kwargs = super()._pre_forward(*inputs, **kwargs)
        self._before_module(inputs, kwargs)
        return inputs, kwargs

    @torch._disable_dynamo(recursive=False)
    def _post_forward(self, output: Any) -> Any:
        self._after_module(output)
        return super()._post_forward(output)

    def _update_process_group(self, new_process_group: dist.ProcessGroup) -> None:
        self._before_new_group()
        super()._update_process_group(new_process_group)


class DdpInternals:
    """One DDP's reducer and join state. Holds the DDP weakly: its reducer holds our hook."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self._reference = weakref.ref(ddp)
        self.parameters: list[Tensor]
        self.sparse: list[bool]
        self.parameters, self.sparse = ddp._build_params_for_reducer()
        names = {id(parameter): name for name, parameter in ddp.module.named_parameters()}
        self.names = [names[id(parameter)] for parameter in self.parameters]

    @property
    def ddp(self) -> Any:
        """None once the DDP is gone."""
        return self._reference()

    @property
    def has_run(self) -> bool:
        return getattr(self.ddp, "_lazy_init_ran", False)

    @property
    def has_comm_hook(self) -> bool:
        return bool(self.ddp.logger and self.ddp._get_ddp_logging_data().get("comm_hook"))

    @property
    def divides_by_active_ranks(self) -> bool:
        join = self.ddp._join_config
        return join.enable and join.is_first_joinable and not self.ddp._divide_by_initial_world_size

    @property
    def lets_ranks_leave(self) -> bool:
        join = self.ddp._join_config
        return bool(join.enable and not join.throw_on_early_termination)

    @property
    def static_graph(self) -> bool:
        return bool(self.ddp.static_graph)

    @property
    def finds_unused(self) -> bool:
        return self.ddp.find_unused_parameters and not self.static_graph

    @property
    def ranks_may_differ(self) -> bool:
        """Whether a parameter may get a gradient on only some ranks."""
        return self.finds_unused and not getattr(self.ddp, "_same_graph_on_every_rank", False)

    def fixed_obstacle(self) -> str:
        """Why this DDP's buckets cannot be replaced; empty if they can."""
        ddp = self.ddp
        if ddp._delay_all_reduce_all_params:
            return "every parameter is in delay_all_reduce_named_params"
        if ddp._use_python_reducer:
            return "torch.compile's Python reducer has no buckets"
        if ddp.mixed_precision is not None:
            return "mixed_precision is on"
        if ddp.is_multi_device_module or ddp.device_type not in ("cpu", "cuda"):
            return "the module is not on one CPU or CUDA device"
        for option in ("skip_all_reduce_unused_params", "lazy_bucket_allocation"):
            if getattr(ddp, option, False):
                return f"{option} is on"
        if any(hasattr(parameter, "_in_backward_optimizers") for parameter in self.parameters):
            return "an optimizer runs inside backward"
        built_for = ddp._get_ddp_logging_data()
        if (built_for["num_parameter_tensors"], built_for["total_parameter_size_bytes"]) != (
            len(self.parameters),
            sum(parameter.nbytes for parameter in self.parameters),
        ):
            return "the trainable parameters changed after DDP was built"
        return self.late_obstacle() or _layout_fault()

    def late_obstacle(self) -> str:
        """The same, for settings that users may turn on after wrapping."""
        if getattr(self.ddp, "require_manual_backward_finalization", False):
            return "require_manual_backward_finalization is on"
        return ""

    def register(self, hook: CommHook) -> None:
        dist._register_comm_hook(self.ddp.reducer, hook, _call_hook)

    def rebuilt_buckets(self) -> Buckets | None:
        """The buckets that DDP would use from the next step, if they are about to change."""
        return _rebuild(self.ddp.reducer, self.ddp.process_group, self.ddp.device)

    def buckets_for(self, order: list[int]) -> Buckets:
        """The buckets that DDP's own reducer would end up with, given this ready order."""
        ddp = self.ddp
        cap = ddp.bucket_bytes_cap
        first = dist._DEFAULT_FIRST_BUCKET_BYTES if ddp.bucket_bytes_cap_default else cap
        caps = list(getattr(ddp, "bucket_bytes_cap_list", None) or (first, cap))
        assign: Any = dist._compute_bucket_assignment_by_size
        if self.finds_unused:
            return list(reversed(assign(self.parameters, caps, self.sparse)[0]))
        return list(assign([self.parameters[i] for i in order], caps, self.sparse, order)[0])

    def set_buckets(self, buckets: Buckets, views: bool, hook: CommHook) -> None:
        """Replace the reducer by one that has exactly ``buckets``, and keeps them. Local.

        It is never a static one.
        """
        ddp = self.ddp
        with self._replacing_reducer():
            ddp.reducer = _exact_reducer(
                self.parameters,
                buckets,
                ddp.process_group,
                self.sparse,
                self.finds_unused,
                views,
                dict(enumerate(self.names)),
                getattr(ddp, "batched_grad_copy", False),
            )
            ddp.logger = dist.Logger(ddp.reducer)
            ddp.reducer.set_logger(ddp.logger)
            ddp.logger.set_construction_data_and_log(
                type(ddp.module).__name__,
                ddp.device_ids or [],
                -1 if ddp.output_device is None else ddp.output_device,
                ddp.broadcast_buffers,
                any(isinstance(module, torch.nn.SyncBatchNorm) for module in ddp.module.modules()),
                False,
            )
        self.register(hook)
        for _ in range(_STEPS_THAT_DDP_TIMES + 1):
            ddp.reducer.prepare_for_forward()

    def restore_stock_reducer(self) -> None:
        """Replace the reducer by the one that DDP starts with. Local."""
        ddp = self.ddp
        with self._replacing_reducer():
            names = dict(enumerate(self.names))
            ddp._ddp_init_helper(self.parameters, self.sparse, names, ddp.static_graph)
        if ddp.static_graph:
            ddp._static_graph_delay_allreduce_enqueued = False
            ddp.reducer._set_static_graph()
            ddp.logger._set_static_graph()
        if getattr(ddp, "require_manual_backward_finalization", False):
            ddp.require_manual_backward_finalization = True

    def resume_step(self, accumulating: bool, awaiting_backward: bool) -> None:
        """Tell a reducer that was replaced in the middle of a step what its predecessor knew."""
        if accumulating and self.finds_unused:
            for index, parameter in enumerate(self.parameters):
                if parameter.grad is not None:  # perhaps from a backward under no_sync
                    self.ddp.reducer._autograd_hook(index)
        if awaiting_backward:
            self.ddp.reducer.prepare_for_backward([])

    def expect_backward(self, outputs: list[Tensor]) -> None:
        self.ddp.reducer.prepare_for_backward(outputs)

    @contextlib.contextmanager
    def _replacing_reducer(self) -> Iterator[None]:
        # A reducer needs every parameter's accumulator, also of one that is frozen for now.
        frozen = [parameter for parameter in self.parameters if not parameter.requires_grad]
        for parameter in frozen:
            parameter.requires_grad_(True)
        # The accumulators carry users' hooks and the CUDA stream, so they outlive the reducer.
        accumulators = [torch.autograd.graph.get_gradient_edge(p) for p in self.parameters]
        self.ddp.reducer._remove_autograd_hooks()
        self.ddp.reducer = self.ddp.logger = None  # first, so that its buckets can be freed
        try:
            with torch.no_grad():
                yield
            if self.finds_unused:
                # It starts uninitialised, and a rank that has joined sends it as it is.
                self.ddp.reducer._get_local_used_map().zero_()
        finally:
            del accumulators
            for parameter in frozen:
                parameter.requires_grad_(False)


def _call_hook(hook: CommHook, bucket: dist.GradBucket) -> Future[Tensor]:
    return hook(bucket)


class _RebuildGroup(dist.ProcessGroup):
    """Stands in for the process group while a reducer rebuilds its buckets.

    A rebuild broadcasts two messages: every index followed by the bucket count, then the bucket
    lengths. This group records them, after putting ``answers`` in their place if it has any.
    """

    def __init__(self, answers: Sequence[list[int]]) -> None:
        super().__init__(0, 1)  # type: ignore[call-arg, arg-type]
        self.answers = answers
        self.messages: list[list[int]] = []

    def borrow_backend(self, group: Any, device: torch.device) -> None:
        """Let the reducer allocate its new buckets from the memory pool of ``group``'s backend."""
        if device.type == "cuda" and backend_name(group, device).startswith("nccl"):
            self.bound_device_id = group.bound_device_id  # registering passes it to the backend
            self._set_default_backend(self.BackendType.NCCL)
            self._register_backend(device, self.BackendType.NCCL, group._get_backend(device))

    def broadcast(self, tensors: list[Tensor], opts: object = None) -> dist.Work:  # type: ignore[override]
        if self.answers:
            tensors[0].copy_(torch.tensor(self.answers[len(self.messages)], device="cpu"))
        self.messages.append(tensors[0].tolist())
        done: Future[list[Tensor]] = Future()
        done.set_result(tensors)
        work: dist.Work = torch._C._distributed_c10d._create_work_from_future(done)  # type: ignore[attr-defined]
        return work


def _rebuild(
    reducer: Any, group: dist.ProcessGroup, device: torch.device, into: Buckets | None = None
) -> Buckets | None:
    """Spend a reducer's one rebuild without communicating; None if it has none to spend."""
    answers = []
    if into:
        answers = [[*(i for bucket in into for i in bucket), len(into)], list(map(len, into))]
        reducer._push_all_rebuilt_params()
    stand_in = _RebuildGroup(answers)
    stand_in.borrow_backend(group, device)
    reducer._update_process_group(stand_in)
    try:
        if not reducer._rebuild_buckets():
            return None
    finally:
        reducer._update_process_group(group)
    indices = iter(stand_in.messages[0])
    return [[next(indices) for _ in range(length)] for length in stand_in.messages[1]]


def _exact_reducer(
    parameters: list[Tensor],
    buckets: Buckets,
    group: dist.ProcessGroup,
    sparse: list[bool],
    find_unused: bool,
    views: bool,
    names: dict[int, str],
    batched_copy: bool,
) -> Any:
    cap = dist._DEFAULT_FIRST_BUCKET_BYTES  # no cap has any effect here
    # Unless it looks for unused parameters, a reducer gets its buckets from its one rebuild. It
    # then starts with a token bucket, so that the gradients are allocated and moved just once.
    first = buckets if find_unused else [buckets[0][:1]]
    arguments = [parameters, first, [cap] * len(first), group, sparse, cap, find_unused, views]
    arguments += [names, cap, False, False, []]
    if "batched_grad_copy" in inspect.signature(DistributedDataParallel.__init__).parameters:
        arguments.append(batched_copy)
    # Below this key, the bucket views are not views to autograd, so `.grad.detach_()` works.
    with torch._C._AutoDispatchBelowADInplaceOrView():
        reducer = dist.Reducer(*arguments)  # type: ignore[arg-type]
        _rebuild(reducer, group, parameters[0].device, into=buckets)
    return reducer


@functools.cache
def _layout_fault() -> str:
    """Rehearse on toy parameters, so that an unknown torch leaves DDP as it is."""
    try:
        dtypes = (torch.float32, torch.float64, torch.float32, torch.float32)
        toys = [torch.zeros(2, dtype=dtype, device="cpu", requires_grad=True) for dtype in dtypes]
        buckets = [[2, 0], [1], [3]]
        group = _RebuildGroup([])
        reducer = _exact_reducer(toys, buckets, group, [False] * 4, False, True, {}, False)
        reducer._push_all_rebuilt_params()
        reducer._rebuild_buckets()  # must now do nothing
        found = [list(map(id, b.parameters())) for b in reducer._get_zeros_like_grad_buckets()]
        if found == [[id(toys[index]) for index in bucket] for bucket in buckets]:
            return ""
        fault = "they came out differently"
    except Exception as error:
        fault = f"{type(error).__name__}: {str(error).splitlines()[0]}"
    return f"torch {torch.__version__} does not take exact buckets ({fault})"
