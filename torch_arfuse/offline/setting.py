"""The machines that a prediction is for."""

from dataclasses import dataclass

from ..planning.profile import Profile
from ..topology import Topology
from .devices import DEVICES, known_device
from .errors import SettingError

_DEFAULT_DEVICE = "a100"


@dataclass(frozen=True)
class Setting:
    """The options of ``arfuse plan``. Each is None or False unless it was given."""

    profile: Profile | None = None
    topology: Topology | None = None
    gpus: int | None = None
    """In each node."""
    nodes: int | None = None
    bus_gbps: float | None = None
    network_gbps: float | None = None
    device: str | None = None
    tflops: float | None = None
    step_s: float | None = None
    """Measured on one device with no DDP. The estimates are scaled to it."""
    autocast: bool = False
    tf32: bool = False
    same_backward: bool = False

    def __post_init__(self) -> None:
        for clash, message in (
            (self.profile and self.bus_gbps, "--bus-gbps has no effect with --links"),
            (self.topology and self.gpus, "--gpus has no effect with --topology"),
            (self.step_s and self.tflops, "--tflops has no effect with --step-ms"),
            (self.tflops and self.tf32, "--tf32 has no effect with --tflops"),
        ):
            if clash:
                raise SettingError(f"{message}; give one of them")

    def chosen_device(self) -> tuple[str | None, str]:
        """Return the device and what names it. It is None if only its speed was given."""
        named = self.profile.device if self.profile else ""
        if self.device is not None:
            if device := known_device(self.device):
                return device, "from --device"
            raise SettingError(
                f"--device must be one of {', '.join(DEVICES)}, not {self.device!r}; "
                "for another GPU, give --tflops or --step-ms in its place"
            )
        if device := known_device(named):
            return device, "from the links file"
        if self.tflops or self.step_s:
            return None, repr(named) if named else "not named"
        if not (self.profile or self.topology or self.bus_gbps):
            return _DEFAULT_DEVICE, "assumed; set --device"
        cause = f"the links file's GPU, {named!r}, is unknown" if named else "no GPU is named"
        raise SettingError(f"{cause}: give --device, --tflops or --step-ms")
