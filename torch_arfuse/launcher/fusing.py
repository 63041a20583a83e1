"""Fusing each DDP as its constructor returns.

That is the one moment at which all ranks are known to be at the same point. The first forward is
not: one rank may evaluate alone, or have no inputs under ``join()``.
"""

import contextlib
import functools
import logging
import os
from collections.abc import Iterator
from typing import Any

import msgspec
import torch
from torch.nn.parallel import DistributedDataParallel

from ..comm.peers import Peers
from ..compat.ddp import original_of
from ..compat.hook_order import next_hook_number
from ..compat.interception import fusion_of, intercept_every_ddp
from ..config import Config
from ..ddp import FusedDDP
from ..fusion import Fusion
from ..log import announce
from .roll_call import RollCall
from .saving import Saver, claim_tag, tagged
from .start import Options


class Launcher:
    """Follows the DDPs that one process builds."""

    def __init__(self, options: Options, folder: str) -> None:
        self._options, self._folder = options, folder
        self._unfinished: dict[int, _Construction] = {}
        self._savers: list[Saver] = []
        Fusion.listeners.append(self._save)

    @contextlib.contextmanager
    def building(
        self,
        ddp: DistributedDataParallel,
        owner: type,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Iterator[None]:
        """Surround the constructor of ``owner``, which is DDP or a subclass.

        Fusing waits for the outermost constructor, since a subclass may still change its reducer.
        """
        with contextlib.ExitStack() as stack:
            if is_outermost := id(ddp) not in self._unfinished:
                self._unfinished[id(ddp)] = _Construction(stack)
                stack.callback(self._unfinished.pop, id(ddp))
            construction = self._unfinished[id(ddp)]
            if owner is DistributedDataParallel and not isinstance(ddp, FusedDDP):
                construction.call_roll(args, kwargs)
            yield
            if owner is DistributedDataParallel:
                construction.tag = claim_tag(self._folder)
                if ddp.process_group.rank() == 0:
                    construction.saver = Saver(ddp, self._options, construction.tag)
                    self._savers.append(construction.saver)
            if is_outermost:
                self._finish(ddp, construction)

    def _finish(self, ddp: DistributedDataParallel, construction: "_Construction") -> None:
        if (roll_call := construction.roll_call) and not fusion_of(ddp):
            # Perhaps its module's, passed on. Ours would hide it.
            taken = "it has an attribute named fusion" if hasattr(ddp, "fusion") else ""
            if not (obstacle := taken or roll_call.obstacle(ddp)):
                self._fuse(ddp, construction.tag, construction.built_at)
            elif roll_call.is_first_to_tell(obstacle):
                announce(logging.WARNING, f"running as stock DDP, because {obstacle}")
        if construction.saver:
            construction.saver.is_stock = not getattr(fusion_of(ddp), "active", False)

    def _fuse(self, ddp: DistributedDataParallel, tag: str, built_at: int) -> None:
        settings = dict(self._options.config)
        if "plan" in settings:
            own = tagged(settings["plan"], Peers(ddp.process_group, ddp.device).broadcast(tag))
            settings["plan"] = own if os.path.exists(own) else settings["plan"]
        fusion = Fusion(ddp, Config(**settings), built_at)
        if not fusion.active:
            return
        intercept_every_ddp()
        vars(ddp)["fusion"], fusion.is_provisional = fusion, True
        if "plan" in settings and self._options.save_report:
            fusion.record()  # a saved plan times no step by itself
        if ddp.device.type == "cuda":
            # Lightning builds DDP on a side stream, and does not wait for rank 0's weights.
            torch.cuda.synchronize(ddp.device)

    def _save(self, fusion: Fusion) -> None:
        self._savers = [saver for saver in self._savers if saver.ddp() is not None]
        ddp = fusion.internals.ddp
        for saver in self._savers:
            if saver.ddp() in (ddp, original_of(ddp)):
                saver.save(fusion)


class _Construction:
    """What the nested constructors of one DDP share."""

    def __init__(self, at_end: contextlib.ExitStack) -> None:
        self._at_end = at_end
        self.roll_call: RollCall | None = None
        self.saver: Saver | None = None
        self.tag, self.built_at = "", next_hook_number()

    def call_roll(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.roll_call = RollCall(args, kwargs)
        self._at_end.callback(self.roll_call.end)


@functools.cache
def launcher(options: str, folder: str) -> Launcher:
    """Return this process's launcher, from what ``start`` has put in the environment."""
    return Launcher(msgspec.json.decode(options, type=Options), folder)
