"""The life of one model's fusion: what happens at each forward and backward, in each state."""

import enum
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import starmap
from typing import Any, ClassVar, Protocol

import torch
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

from .. import kernels
from ..comm import Peers, Routes
from ..comm.discovery import discover
from ..comm.groups import Lease
from ..compat import DdpInternals, ReducerProgress, isolated, label
from ..config import Config
from ..encodings import ENCODINGS
from ..engine import Engine, Mode
from ..log import announce
from ..payloads import PAYLOADS
from ..planning import RAW, CostModel, Group, Plan
from ..planning.choice import Problem
from ..planning.plan import ruled_out
from ..trace import describe
from ..weak import weakly
from .admission import Facts, admit
from .handshake import agree
from .obstacles import comm_hook_obstacle
from .preparation import as_configured, price_routes
from .recording import Windows
from .trial import Trial
from .warmup import Steps, Warmup, first_step
from .watcher import Watcher


class State(enum.Enum):
    PLANNING = enum.auto()
    CHECKING = enum.auto()
    """A saved plan is in, and its first step is being watched for the rules of safety."""
    SETTLED = enum.auto()
    STOCK = enum.auto()
    """The model is plain DDP: it was closed, or uses a feature that rules fusion out."""


class Extension(Protocol):
    """A feature that follows the model's steps, and needs every rank in each of them."""

    name: str

    def before_forward(self) -> None: ...

    def after_forward(self, synchronising: bool) -> None: ...

    def after_backward(self) -> None: ...

    def replan(self) -> None: ...

    def detach(self) -> None: ...

    def remarks(self) -> Iterator[str]: ...


class LifeCycle:
    """Made by ``FusedDDP`` and ``attach``, on every rank at once."""

    listeners: ClassVar[list[Callable[[Any], None]]] = []
    """Called with a fusion when it has settled, and when it has recorded further steps."""
    is_provisional = False
    """Whether ``arfuse run`` has made it, so that the script's own ``attach`` replaces it."""

    @isolated
    def __init__(self, ddp: DistributedDataParallel, config: Config, built_at: int | None) -> None:
        self.config = config
        self.plan: Plan | None = None
        """None until settled. The same on every rank."""
        self.trial: Trial | None = None

        self._state = State.STOCK
        self._problem: Problem | None = None
        self._warmup: Warmup | None = None
        self._facts = Facts()
        self._unused_codes: dict[str, str] = {}
        # What has run since the last synchronised backward: a forward outside no_sync, one inside.
        self._awaiting_backward = self._accumulating = False
        self._has_seen_output = False
        """Whether the module has returned through DDP since a backward was last prepared."""
        self._is_captured = False
        """Whether a CUDA graph refers to the present buckets."""
        self._device = ddp.device
        self.internals = internals = DdpInternals(ddp, built_at)
        self._progress = ReducerProgress(internals)
        self.extension: Extension | None = None
        self.peers = peers = Peers(ddp.process_group, ddp.device)
        self.lease = Lease(peers)
        self.groups = self.lease.manager
        """The process groups that have been made inside the model's own."""
        self._gradients = list(
            map(describe, internals.names, internals.parameters, internals.sparse)
        )
        agreed = agree(peers, internals, config, self._gradients)
        self.topology = discover(peers, agreed.topology)
        """GPU ``i`` is that of rank ``i`` of the model's group."""
        self._windows, self._profile = Windows(peers), agreed.profile
        if agreed.obstacle:
            self._stand_aside(agreed.obstacle)
            return

        self._routes = Routes(
            self.topology, self.lease, config.wire_dtype_object, agreed.closed_encodings
        )
        self._same_backward = config.same_backward or internals.has_same_graph or peers.size == 1
        self._routes.keep_apart(not self._same_backward)
        internals.take_over(self)
        probed = None
        if saved_plan := agreed.saved_plan and as_configured(
            agreed.saved_plan, config, self._gradients
        ):
            self._routes.keep(saved_plan.choices)
            self._routes.connect(saved_plan.ways)
        else:
            with internals.lending_bucket_memory():
                probed = self._price_routes(agreed.deterministic)
        # Only now, so that a failure above leaves DDP with no hook.
        self.engine = Engine(
            internals,
            self._progress,
            self.lease,
            self._routes,
            config.bucket_views,
            self._same_backward,
            weakly(self.after_backward),
        )
        self._watcher = Watcher(internals, self.engine, self._windows)
        if saved_plan:
            self._run(self._saved(saved_plan, agreed.has_run))
        else:
            self._warm_up(probed)

    @property
    def settled(self) -> bool:
        """Whether planning is over. The same on every rank."""
        return self._state is not State.PLANNING

    @property
    def active(self) -> bool:
        """False if the model is running as stock DDP."""
        return self._state is not State.STOCK

    @property
    def kernels(self) -> kernels.Backend:
        """Whether the compiled extension or torch operations scale this model's gradients."""
        return kernels.backend(self._device)

    @isolated
    def replan(self) -> None:
        """Plan again, as after a change of batch size. Call it on every rank at the same step."""
        if not self.active:
            return
        self._catch_up()
        self._end_warmup()
        if self.extension:
            self.extension.replan()
        deterministic = self.peers.count(torch.are_deterministic_algorithms_enabled())
        self._routes.keep_apart(not self._same_backward)
        probed = self._price_routes(bool(deterministic))
        self.plan = self._problem = self.trial = None
        self._is_captured = False
        self._windows.forget()
        self._warm_up(probed)

    @isolated
    def close(self) -> None:
        """Make the model stock DDP again. Call it on every rank at the same step, or not at all."""
        if not self.active:
            return
        self._catch_up()
        self._end_warmup()
        if self.extension:
            self.extension.detach()
        self._state = State.STOCK
        note = "running as stock DDP, because the fusion was closed before it settled"
        self.plan = self.plan or Plan((), {}, "ddp", notes=(note,))
        del self.engine, self._routes, self._watcher
        self.lease.give_back()
        if not self.internals.has_lost_handle:
            self.internals.restore_stock_reducer()
            self.internals.resume_step(self._accumulating, self._awaiting_backward)
            self._progress.poll()

    @isolated
    def before_sharding(self) -> None:
        """Get the routes ready for reduce-scatters, and drop any that cannot be. A collective."""
        self._routes.talk_directly()
        if self._routes.connect(scatters=True) and self.plan:
            self.plan = self._admitted(self.plan)
            if self._state is State.SETTLED:
                self.engine.use(self.plan.groups, Mode.SETTLED)

    def check_join(self, joined: bool) -> None:
        if self.extension and self.internals.lets_ranks_leave:
            # A rank with no inputs at all gets here only after it has heard from the others.
            if not joined and (heard := Join.notify_join_context(self.internals.ddp)):
                heard.wait()
            raise RuntimeError(
                f"{self.extension.name} cannot run under join(), because it needs every rank in "
                "every step. Give the ranks equally many batches, "
                "pass throw_on_early_termination=True, or use a plain optimizer."
            )

    def before_static_graph(self) -> None:
        if self.active and self.engine.has_own_buckets and not self.internals.handle.forwards:
            self._stand_aside("static_graph was turned on late; pass it to the constructor")
        self.internals.static_graph = True

    def before_new_group(self) -> None:
        """Go back to stock DDP. The step in progress, if any, is abandoned."""
        self._awaiting_backward = self._accumulating = False
        self._stand_aside("its process group was replaced; arfuse.attach fuses it again")

    def before_comm_hook(self, name: str) -> None:
        if self.active:
            self._stand_aside(comm_hook_obstacle(name))

    def before_step(self) -> None:
        """Get the reducer ready for a forward with gradients, or for a step of a joined rank."""
        if self.active:
            self._catch_up()
            self._install()
            self.groups.follow_timeout()

    def before_forward(self) -> None:
        if self._capturing:
            self._before_capture()
        if self.extension:
            self.extension.before_forward()
        if torch.is_grad_enabled() and (obstacle := self.internals.late_obstacle()):
            self._stand_aside(obstacle)

    def before_module(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._has_seen_output = False
        # DDP has just checked that its reducer is ready for a new step, and raised if not.
        if torch.is_grad_enabled() and self.engine.forget_failed_step():
            self._awaiting_backward = self._accumulating = False
        if self._warmup and self._warmup.tracer and torch.is_grad_enabled():
            self._warmup.tracer.before_forward(args, kwargs)
        if self._watcher.is_on and torch.is_grad_enabled():
            self._watcher.mark_forward_start((args, kwargs))

    def after_module(self, output: object) -> None:
        if self.extension:
            self.extension.after_forward(self._synchronising)
        if not torch.is_grad_enabled():
            return
        if not self._accumulating or self._synchronising:
            self._trace(output)
        self._accumulating |= not self._synchronising
        self._has_seen_output = True
        self._look_at(output, will_reduce=self._awaiting_backward or self._synchronising)

    def before_backward(self, outputs: list[torch.Tensor]) -> None:
        """Get ready for a backward that will be reduced. DDP asks for it, or the user's code."""
        if not self.active:
            return
        self._catch_up()
        if not self._has_seen_output:
            self.engine.forget_failed_step()
        self._install()
        if not self._has_seen_output:
            self._trace(outputs)
            self._look_at(outputs, will_reduce=True)
        self._awaiting_backward, self._has_seen_output = True, False

    def expect_backward(self, outputs: list[torch.Tensor]) -> None:
        """DDP reduces one backward after its forwards. Have it reduce a further one."""
        self._catch_up()
        if not self._awaiting_backward:
            self.internals.ddp.reducer.prepare_for_backward(outputs)
        self._awaiting_backward = True

    @isolated
    def after_backward(self) -> None:
        self.engine.end_step()
        self._awaiting_backward = self._accumulating = False
        self._watcher.count_step()
        if self._state is State.SETTLED:
            was_recording = self._watcher.is_on
            self._watcher.after_settled_step()
            if was_recording and not self._watcher.is_on:
                self._tell_listeners()
        elif self._watcher.is_on:
            with label("plan"):
                self._resume(self._watcher.end_step())
            self._watcher.begin_step()  # only now, so that our own work is in no step's time
        if self.extension:
            self.extension.after_backward()

    def _trace(self, output: object) -> None:
        if self._warmup and self._warmup.tracer:
            with label("trace"):
                self._warmup.tracer.after_forward(output)

    def _look_at(self, output: object, will_reduce: bool) -> None:
        if self._watcher.is_on:
            self._watcher.mark_forward_end()
        if will_reduce:
            self.engine.after_forward(output)

    def _catch_up(self) -> None:
        """Take note of a step that the reducer has run alone."""
        if self._progress.poll():
            self._awaiting_backward = self._accumulating = False
            if self.active:
                self._watcher.after_unseen_step(self._state is State.SETTLED)

    def _install(self) -> None:
        in_a_step = self._awaiting_backward or self._accumulating
        self.engine.install_pending(keep_hook=in_a_step or self._is_captured)

    @property
    def _forced_encoding(self) -> str:
        forced = self.config.forced_encoding
        return forced if forced in self._routes.kept else RAW

    @property
    def _synchronising(self) -> bool:
        return bool(self.internals.ddp.require_backward_grad_sync)

    @property
    def _capturing(self) -> bool:
        return self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def _before_capture(self) -> None:
        if self.extension:
            raise RuntimeError(
                f"a CUDA graph cannot wait for {self.extension.name}: use a plain one"
            )
        if not torch.is_grad_enabled():
            return
        if self.plan is None or self._state is not State.SETTLED:
            raise RuntimeError(
                "a CUDA graph would outlive the buckets that planning replaces: run steps "
                "until model.fusion.settled, and at least one, before capturing"
            )
        closed = {name: f"a CUDA graph would replay one step's {name}" for name in PAYLOADS}
        closed |= {name: "it makes the host wait" for name, e in ENCODINGS.items() if e.code}
        self.plan, self._is_captured = admit(self.plan, Facts(closed)), True
        self._use(self.plan)

    def _price_routes(self, deterministic: bool) -> CostModel | None:
        size_bytes = sum(gradient.size_bytes for gradient in self._gradients)
        with label("probe"):
            return price_routes(
                self._routes,
                self.peers,
                self.config,
                self._profile,
                size_bytes,
                deterministic,
            )

    def _warm_up(self, probed: CostModel | None) -> None:
        self._warmup = Warmup(
            self.internals, self.engine, self._watcher, self.config, self._gradients, self._facts
        )
        self._run(self._warmup.run(probed, self._forced_encoding))

    def _saved(self, plan: Plan, has_run: bool) -> Steps[Plan]:
        internals = self.internals
        if has_run or internals.static_graph or self.engine.launches_like_ddp:
            if not (has_run or internals.static_graph):  # else DDP's own reducer runs that step
                self.plan, self._state = self._admitted(plan), State.CHECKING
                self._use(self.plan, Mode.QUIET)
            self._watcher.start()
            step = yield from first_step(self.peers, self._watcher)
            self._facts = self._facts.after(step, self.engine, internals)
        return plan

    def _use(self, plan: Plan, mode: Mode = Mode.SETTLED) -> None:
        self.engine.use(plan.groups, mode)
        # Gradients that are views would keep the old buckets alive beside the new.
        if not self.engine.views or all(p.grad is None for p in self.internals.parameters):
            self._install()

    def _admitted(self, plan: Plan) -> Plan:
        return admit(plan, replace(self._facts, closed_routes=self._routes.closed_because))

    def _run(self, steps: Steps[Plan]) -> None:
        self._state, self._steps = State.PLANNING, steps
        self._resume(None)

    def _resume(self, step: Any) -> None:
        try:
            order = self._steps.send(step)
            self.engine.use(order.groups, order.mode)
        except StopIteration as finished:
            is_saved = self._warmup is None
            self._end_warmup()
            self.plan = plan = self._admitted(finished.value)
            if not is_saved:  # the planner did without these, so admission had nothing to note
                closed = starmap(ruled_out, self._routes.closed_because.items())
                self.plan = plan = replace(plan, notes=tuple(dict.fromkeys([*plan.notes, *closed])))
            if plan.groups == tuple(map(Group, self._facts.ddp_layout)):
                self._routes.keep_apart(False)
            if plan.groups:
                self._use(plan)
            self._routes.keep(
                plan.choices | {self.config.route} - self._routes.closed_because.keys()
            )
            self._state = State.SETTLED
            self._conclude(plan, is_saved)
            self._watcher.open_window_if_due()
            self._tell_listeners()

    def _conclude(self, plan: Plan, is_saved: bool) -> None:
        raise NotImplementedError  # the verdict belongs to the report, which Fusion adds

    def _tell_listeners(self) -> None:
        for listener in self.listeners:
            listener(self)

    def _end_warmup(self) -> None:
        if warmup := self._warmup:
            self._problem, self.trial, self._facts = warmup.problem, warmup.trial, warmup.facts
            self._unused_codes = warmup.codes.unused
            warmup.close()
        self._steps.close()
        self._watcher.stop()
        self._warmup = None
        self.engine.use(None, Mode.SETTLED)

    def _stand_aside(self, obstacle: str) -> None:
        self.close()
        note = f"running as stock DDP, with no setting of Config in force, because {obstacle}"
        self.plan = Plan((), {}, "ddp", notes=(note,))
        if self.peers.rank == 0:
            announce(logging.WARNING, note)
