"""How a job came to run its plan, which decides what the verdict may claim."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..config import Config
from ..lifecycle.trial import Trial
from ..planning import Group, Optimal, Plan


@dataclass(frozen=True)
class Settling:
    """With no trial and no reason given, the search found nothing better than DDP's layout."""

    groups: tuple[Group, ...] = ()
    trial: Trial | None = None
    untried: str = ""
    """Why the plan was not compared with DDP."""
    stock: str = ""
    """Why the model is plain DDP."""
    extras: tuple[str, ...] = ()
    """What is in force on DDP's layout too, so that this is not stock DDP."""
    unused: Mapping[str, str] = field(default_factory=dict)
    """The encodings that the plan could have taken and does not, each with the reason."""

    @classmethod
    def of(
        cls, plan: Plan, config: Config, trial: Trial | None, is_saved: bool, extension: str | None
    ) -> "Settling":
        wire = config.wire_dtype_name and f"wire_dtype={config.wire_dtype_name}"
        extras = tuple(filter(None, (wire, extension)))
        return cls(plan.groups, trial, _untried(plan, config, is_saved), extras=extras)


def _untried(plan: Plan, config: Config, is_saved: bool) -> str:
    if is_saved and plan.groups:
        return "running a saved plan"
    if plan.planner == "ddp" and plan.predicted_step_s is None:
        return f"planning kept DDP's layout: {plan.notes[0]}"
    if not plan.measured:
        return "running a plan made from estimates, because deterministic algorithms are on"
    forced = {
        f"planner={plan.planner!r}": not isinstance(config.planner_object, Optimal),
        f"route={config.route!r}": config.route in plan.choices,
        "packing=True": config.forced_encoding in plan.choices,
    }
    settings = " and ".join(setting for setting, applies in forced.items() if applies)
    return settings and f"running with {settings}, as Config asks"
