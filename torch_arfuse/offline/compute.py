"""The time of a model's own work on a device, at the precision that torch would use."""

from dataclasses import dataclass, replace

import torch

from ..planning import BackwardGraph
from ..trace.op_cost import ATTENTION, CONVOLUTIONS, PRODUCTS, Arithmetic, Roofline, roofline
from .devices import CPU, SHEETS, Sheet
from .errors import SettingError
from .model import Model
from .setting import Setting

_FLOPS_REACHED, _BANDWIDTH_REACHED = 0.6, 0.75
_OPTIMIZER_PASSES = 7  # fused AdamW reads four tensors of the weights' size, and writes three
_MOST_SPEEDUP = 20  # of a measured step over the estimate; beyond it, the unit is likely wrong
_TYPICAL = Sheet(1, 32, 64, 128, 640)  # the proportions of a GPU that has no data sheet here


@dataclass(frozen=True)
class Compute:
    graph: BackwardGraph
    memory_bytes_per_s: float
    """At the peak, as on a data sheet."""
    on_cpu: bool
    in_fp16: bool
    """Whether 16-bit values are fp16, as opposed to bf16."""
    assumptions: dict[str, str]


def estimate(model: Model, setting: Setting) -> Compute:
    """Trace one step of the model, and time it on the setting's device."""
    device, origin = setting.chosen_device()
    sheet = SHEETS.get(device or "", _TYPICAL)
    if setting.autocast and torch.float32 not in model.dtypes:
        raise SettingError("--autocast has no effect: the model has no fp32 weight or input")
    if setting.tf32 and (device == CPU or not sheet.tf32_tflops):
        raise SettingError(f"--tf32 has no effect: the {device} has no TF32")
    in_fp16 = torch.float16 in model.dtypes or (
        not sheet.tf32_tflops and torch.bfloat16 not in model.dtypes
    )
    peaks = _peaks(sheet, model, setting.tf32, in_fp16)
    rates = _rates(device, sheet, peaks, setting.tflops, setting.autocast or model.is_16_bit)
    graph = model.graph(rates, setting.autocast)
    used = {node.meta.get("arithmetic") for node in graph.fx.nodes}
    if setting.tf32 and Arithmetic(PRODUCTS, 4) not in used:
        raise SettingError("--tf32 has no effect: the step has no matrix product in fp32")

    weights_bytes = sum(gradient.size_bytes for gradient in graph.gradients)
    outside_s = graph.forward_s + rates.time_s(0, _OPTIMIZER_PASSES * weights_bytes)
    step_s = outside_s + graph.backward_s
    work = (setting.step_s or step_s) / step_s
    if device in SHEETS and work * _MOST_SPEEDUP < 1:
        raise SettingError(
            f"--step-ms {work * step_s * 1e3:g} is too short for this model on the {device}, "
            f"where a step takes about {step_s * 1e3:.0f} ms"
        )
    graph = replace(
        graph.scaled(work), forward_s=graph.forward_s * work, outside_s=outside_s * work
    )
    kinds = [
        f"{kind.operators} in {'fp32' if device == CPU and name == 'TF32' else name}"
        + ("" if setting.step_s else f" at {rates.rate(kind) / 1e12:.3g} TFLOP/s")
        for kind, (name, _) in peaks.items()
        if kind in used
    ]
    assumptions = {
        "device": f"{device or 'Unknown'} ({origin}). {_basis(device, setting, rates)}",
        "arithmetic": f"Runs {', '.join(kinds) or 'no matrix product and no convolution'}.",
        "step": (
            f"{step_s * work * 1e3:.1f} ms on one device, "
            + ("from --step-ms." if setting.step_s else "for forward, backward and fused AdamW.")
            + ("" if setting.step_s else " Loading data, clipping and Python's time are left out.")
        ),
        "memory": (
            f"Not checked. Trained weights, gradients and AdamW's state take "
            f"{4 * weights_bytes / 1e9:.3g} GB on each device, before activations."
        ),
    }
    peak_bytes_per_s = rates.bytes_per_s / (1 if device == CPU else _BANDWIDTH_REACHED)
    return Compute(graph, peak_bytes_per_s, device == CPU, in_fp16, assumptions)


def _peaks(
    sheet: Sheet, model: Model, tf32: bool, in_fp16: bool
) -> dict[Arithmetic, tuple[str, float]]:
    """Return the precision and the peak TFLOP/s of each kind of arithmetic."""
    fp32 = "fp32", sheet.fp32_tflops
    narrow = "fp16" if in_fp16 else "bf16", sheet.fp16_tflops
    if not (in_fp16 or sheet.tf32_tflops):
        narrow = "bf16 without tensor cores", sheet.fp32_tflops
    wide = "fp64", sheet.fp64_tflops
    if torch.complex64 in model.dtypes:  # eight bytes too, and four real products for each
        wide = "complex64", sheet.fp32_tflops / 4
    products, convolutions = _tf32_allowed()
    allowed = {PRODUCTS: tf32 or products, CONVOLUTIONS: convolutions, ATTENTION: False}
    peaks = {}
    for operators, may in allowed.items():
        single = ("TF32", sheet.tf32_tflops) if may and sheet.tf32_tflops else fp32
        for itemsize, peak in ((2, narrow), (4, single), (8, wide)):
            peaks[Arithmetic(operators, itemsize)] = peak
    return peaks


def _tf32_allowed() -> tuple[bool, bool]:
    """Read torch's switches for products and convolutions, which the model's code may have set."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    if convolutions := getattr(cudnn, "conv", None):  # from 2.9, where allow_tf32 may raise
        return matmul.fp32_precision == "tf32", convolutions.fp32_precision == "tf32"
    return matmul.allow_tf32, cudnn.allow_tf32


def _rates(
    device: str | None,
    sheet: Sheet,
    peaks: dict[Arithmetic, tuple[str, float]],
    tflops: float | None,
    sixteen_bit: bool,
) -> Roofline:
    rates = roofline(CPU)
    if device != CPU:
        rates = Roofline(
            sheet.fp32_tflops * 1e12 * _FLOPS_REACHED,
            sheet.memory_gb_per_s * 1e9 * _BANDWIDTH_REACHED,
            roofline("cuda").operator_s,
            {kind: peak * 1e12 * _FLOPS_REACHED for kind, (_, peak) in peaks.items()},
        )
    if not tflops:
        return rates
    usual = rates.rate(Arithmetic(PRODUCTS, 2 if sixteen_bit else 4))
    bytes_per_s = rates.bytes_per_s * (1 if device in SHEETS else tflops * 1e12 / usual)
    return Roofline(tflops * 1e12, bytes_per_s, rates.operator_s)


def _basis(device: str | None, setting: Setting, rates: Roofline) -> str:
    """Say where the rates come from."""
    memory = f"{rates.bytes_per_s / 1e9:.0f} GB/s"
    if setting.tflops:
        return f"Its arithmetic is from --tflops, and its memory is assumed to move {memory}."
    if setting.step_s:
        return f"Its speed is from --step-ms, and its memory is assumed to move {memory}."
    if device == CPU:
        return f"It is one core, whose memory is assumed to move {memory}."
    return (
        f"It is assumed to reach {_FLOPS_REACHED:.0%} of its data sheet's dense arithmetic and "
        f"{_BANDWIDTH_REACHED:.0%} of its memory bandwidth ({memory})."
    )
