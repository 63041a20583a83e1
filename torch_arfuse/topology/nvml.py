"""What NVML says of a GPU. Any query may fail, and then only its own answer is missing."""

import contextlib
import ctypes
import os
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import pynvml

from .sightings import Sighting

_PCIE_LEVELS = {
    pynvml.NVML_TOPOLOGY_INTERNAL: "PIX",
    pynvml.NVML_TOPOLOGY_SINGLE: "PIX",
    pynvml.NVML_TOPOLOGY_MULTIPLE: "PXB",
    pynvml.NVML_TOPOLOGY_HOSTBRIDGE: "PHB",
    pynvml.NVML_TOPOLOGY_NODE: "NODE",
    pynvml.NVML_TOPOLOGY_SYSTEM: "SYS",
}
_HIDDEN_SWITCH = ":ff:ff"


def sight(host: str, uuid: str) -> Sighting:
    """Describe the GPU with this UUID, which has no prefix; if NVML fails, only its host."""
    with contextlib.suppress(pynvml.NVMLError), _session():
        for prefix in ("", "GPU-", "MIG-"):
            if handle := _ask(pynvml.nvmlDeviceGetHandleByUUID, prefix + uuid):
                return _sight(host, handle)
    return Sighting(host)


def sight_visible() -> list[Sighting]:
    """Describe this machine's GPUs, as ``CUDA_VISIBLE_DEVICES`` picks and orders them."""
    with _session():
        handles = _handles()
        if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
            handles = list(_chosen(visible, handles))
        return [_sight("", handle) if handle else Sighting("") for handle in handles]


@contextlib.contextmanager
def _session() -> Iterator[None]:
    pynvml.nvmlInit()
    try:
        yield
    finally:
        _ask(pynvml.nvmlShutdown)


def _ask(query: Callable[..., Any], *arguments: object) -> Any:
    try:
        return query(*arguments)
    except pynvml.NVMLError:  # WSL says Unknown, MIG NoPermission, old drivers FunctionNotFound
        return None


def _handles() -> list[Any]:
    count = _ask(pynvml.nvmlDeviceGetCount) or 0
    return [_ask(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(count)]


def _chosen(visible: str, handles: list[Any]) -> Iterator[Any]:
    """Pick GPUs as CUDA does: a UUID may be shortened, and a bad entry ends the list."""
    uuids = [(handle and _ask(pynvml.nvmlDeviceGetUUID, handle)) or "" for handle in handles]
    for entry in map(str.strip, visible.split(",")):
        matches = [h for h, uuid in zip(handles, uuids, strict=True) if uuid.startswith(entry)]
        if entry.isdecimal() and int(entry) < len(handles):
            yield handles[int(entry)]
        elif entry.startswith("GPU-") and len(matches) == 1:
            yield matches[0]
        elif entry.startswith("MIG-"):
            yield _ask(pynvml.nvmlDeviceGetHandleByUUID, entry)
        else:
            return


def _sight(host: str, handle: Any) -> Sighting:
    sliced = bool(_ask(pynvml.nvmlDeviceIsMigDeviceHandle, handle))
    if sliced and not (handle := _ask(pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle, handle)):
        return Sighting(host)
    sliced = sliced or bool((_ask(pynvml.nvmlDeviceGetMigMode, handle) or [0])[0])
    bus = _bus(_ask(pynvml.nvmlDeviceGetPciInfo, handle))
    others = {_bus(_ask(pynvml.nvmlDeviceGetPciInfo, h)): h for h in _handles() if h}
    others = {theirs: other for theirs, other in others.items() if theirs not in ("", bus)}
    levels = {
        theirs: _ask(pynvml.nvmlDeviceGetTopologyCommonAncestor, handle, other)
        for theirs, other in others.items()
    }
    nvlinks = Counter(() if sliced else _far_ends(handle, others))  # MIG has no peer access
    return Sighting(
        host,
        bus,
        index=_ask(pynvml.nvmlDeviceGetIndex, handle),
        numa=_numa(handle),
        switch_links=nvlinks.pop("switch", 0),
        nvlinks=dict(nvlinks),
        pcie={theirs: _PCIE_LEVELS[n] for theirs, n in levels.items() if n in _PCIE_LEVELS},
        domain=_domain(handle),
    )


def _far_ends(handle: Any, others: dict[str, Any]) -> Iterator[str]:
    """Return the far end of each active link: a bus id, or ``switch``."""
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        if not _ask(pynvml.nvmlDeviceGetNvLinkState, handle, link):
            continue
        kind = _ask(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, handle, link)
        bus = _bus(_ask(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, link))
        if kind == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH or bus.endswith(_HIDDEN_SWITCH):
            yield "switch"
        elif bus in others or (bus and kind == pynvml.NVML_NVLINK_DEVICE_TYPE_GPU):
            yield bus
        elif kind != pynvml.NVML_NVLINK_DEVICE_TYPE_IBMNPU and _reaches_all(handle, others):
            yield "switch"
        elif bus:
            yield bus  # perhaps a GPU that this container cannot see


def _reaches_all(handle: Any, others: dict[str, Any]) -> bool:
    status = (
        _ask(pynvml.nvmlDeviceGetP2PStatus, handle, other, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
        for other in others.values()
    )
    return set(status) == {pynvml.NVML_P2P_STATUS_OK}


def _bus(info: Any) -> str:
    return "" if info is None else str(info.busId).lower().partition(".")[0]


def _numa(handle: Any) -> int | None:
    nodes = _ask(pynvml.nvmlDeviceGetMemoryAffinity, handle, 1, pynvml.NVML_AFFINITY_SCOPE_NODE)
    return int(nodes[0]).bit_length() - 1 if nodes and nodes[0].bit_count() == 1 else None


def _domain(handle: Any) -> str:
    """Name the GPU's NVLink domain. A lone NVSwitch node has a cluster UUID of zeros."""
    for query, info in (
        (pynvml.nvmlDeviceGetGpuFabricInfoV, pynvml.c_nvmlGpuFabricInfoV_t()),
        (pynvml.nvmlDeviceGetGpuFabricInfo, pynvml.c_nvmlGpuFabricInfo_t()),
    ):
        if _ask(query, handle, ctypes.byref(info)) is not None:
            done = info.state == pynvml.NVML_GPU_FABRIC_STATE_COMPLETED and not info.status
            cluster = bytes(info.clusterUuid)
            return f"{cluster.hex()}/{info.cliqueId}" if done and any(cluster) else ""
    return ""
