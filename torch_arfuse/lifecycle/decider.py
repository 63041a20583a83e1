"""Rank 0 chooses for all. If that fails, training goes on with DDP's layout."""

import logging
from collections.abc import Callable, Sequence

from ..comm.peers import Peers
from ..log import announce, logger, one_line
from ..planning import Gradient, Group, Layout, Parameter, Plan


def plan_on_rank_0(
    peers: Peers, choose: Callable[[], Plan], fall_back: Callable[[str], Plan]
) -> Plan:
    """Run ``choose`` on rank 0, and return its plan on every rank. A collective.

    The other ranks are waiting, so if it raises, ``fall_back`` gets the error's text instead.
    """
    message = None
    if peers.rank == 0:
        try:
            plan = choose()
        except Exception as error:
            logger.debug("planning failed", exc_info=True)
            plan = fall_back(one_line(error))
        message = plan.to_json()
    return Plan.from_json(peers.broadcast(message))


class Decider:
    def __init__(self, peers: Peers, gradients: Sequence[Gradient], ddp_layout: Layout) -> None:
        self._peers = peers
        self._parameters = {gradient.name: Parameter.of(gradient) for gradient in gradients}
        self.ddp_layout = ddp_layout
        self.ddp_groups = tuple(map(Group, ddp_layout))

    def decide(self, choose: Callable[[], Plan]) -> Plan:
        """Return on every rank the plan that rank 0 chooses. A collective."""
        return plan_on_rank_0(
            self._peers, choose, lambda error: self.after_failure(f"planning failed ({error})")
        )

    def ddp_plan(self, note: str) -> Plan:
        return Plan(self.ddp_groups, self._parameters, "ddp", notes=(note,))

    def after_failure(self, failure: str) -> Plan:
        if self._peers.rank == 0:
            announce(logging.WARNING, f"{failure}, so training goes on with DDP's layout")
        return self.ddp_plan(failure)
