"""Predicted steps on published NCCL curves, and a check against PyTorch's own DDP benchmark.

    python benchmarks/published.py FILE...

A FILE is the output of all_reduce_perf, or a CSV with the columns system, bytes and in_place_us,
whose systems are named like h100x16_2node.
"""

import argparse
import csv
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import transformers as hf

import workloads
from torch_arfuse.offline.forecast import forecast
from torch_arfuse.offline.model import Model, parameters_without_memory
from torch_arfuse.offline.setting import Setting
from torch_arfuse.planning import FLAT, Link
from torch_arfuse.planning.profile import Profile
from torch_arfuse.planning.unmeasured import assumed_cost
from torch_arfuse.topology import load
from workloads import Workload, images, text

MODELS = {
    "ResNet-50, 64 x 224": Workload(workloads.resnet50, images(64, 224, 1000)),
    "BERT-large, 8 x 512": Workload(
        lambda: hf.BertForMaskedLM(hf.BertConfig(**workloads.encoder(1024, 24))),
        text(8, 512, 30522),
    ),
    "GPT-2, 8 x 1024": workloads.WORKLOADS["gpt2"],
    "1B decoder, 2 x 2048": Workload(
        lambda: hf.LlamaForCausalLM(
            hf.LlamaConfig(
                hidden_size=2048,
                intermediate_size=5632,
                num_hidden_layers=22,
                num_key_value_heads=4,
                use_cache=False,
            )
        ),
        text(2, 2048, 32000),
    ),
}
# pytorch/pytorch, benchmarks/distributed/ddp/README.md: ResNet-50, batch 32, V100s in a cube mesh.
WITHOUT_DDP_S, ON_8_GPUS_S = 0.097, 0.104


# Bus bandwidths in public reports of nccl-tests.
SLOW_LINKS = {
    "2 hosts, A10G, TCP": (2, 2, 0.8e9, "a10g"),
    "4 RTX 4090, PCIe": (4, 1, 2.6e9, "4090"),
    "4 RTX 4090, fast PCIe": (4, 1, 18e9, "4090"),
    "8 RTX 4090, PCIe": (8, 1, 15e9, "4090"),
}


def slow_links() -> Iterator[tuple[str, Setting]]:
    for name, (ranks, hosts, bus_bytes_per_s, device) in SLOW_LINKS.items():
        link = Link.assumed(100e-6, bus_bytes_per_s * ranks / (2 * (ranks - 1)))
        profile = Profile(replace(assumed_cost("cuda", None), links={FLAT: link}), ranks, hosts, "")
        yield name, Setting(profile, device=device, autocast=True)


def profiles(path: Path) -> Iterator[tuple[str, Profile]]:
    if path.suffix != ".csv":
        yield path.stem, Profile.load(path)
        return
    for system, group in groupby(
        csv.DictReader(path.read_text().splitlines()), lambda r: r["system"]
    ):
        rows = [(int(row["bytes"]), float(row["in_place_us"]) / 1e6) for row in group]
        link = Link.fitted([size for size, _ in rows], [time_s for _, time_s in rows])
        device, ranks, hosts = re.findall(r"(\w+)x(\d+)_(\d+)node", system)[0]
        cost = replace(assumed_cost("cuda", None), links={FLAT: link})
        yield system, Profile(cost, int(ranks), int(hosts), device)


def built(workload: Workload) -> Model:
    with parameters_without_memory():
        return Model.of((workload.model(), workload.batch()))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", type=Path, nargs="*")
    parser.add_argument("--same-backward", action="store_true", help="as that setting of Config")
    args = parser.parse_args()
    curves = {n: Setting(p, autocast=True) for path in args.files for n, p in profiles(path)}
    curves |= dict(slow_links())
    print(f"| predicted | {' | '.join(curves)} |\n|---|{'---|' * len(curves)}")
    for name, workload in MODELS.items():
        model, cells = built(workload), []
        for setting in curves.values():
            asked = replace(setting, same_backward=args.same_backward)
            steps_s = forecast(model, asked).report.baselines
            default, best = (steps_s[key] / steps_s["optimal"] for key in ("ddp", "best_ddp"))
            cells.append(f"{steps_s['ddp'] * 1e3:.0f} ms: {default:.2f}x, {best:.2f}x")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)

    model = built(Workload(workloads.resnet50, images(32, 224, 1000)))
    mesh = Setting(
        topology=load(Path(__file__).parent / "machines" / "cube-mesh.txt"), device="v100"
    )
    for how, setting in (("data sheet", mesh), ("97 ms", replace(mesh, step_s=WITHOUT_DDP_S))):
        step_s = forecast(model, setting).report.baselines["ddp"]
        print(
            f"ResNet-50 on 8 V100s, compute from the {how}: predicted {step_s * 1e3:.1f} ms, "
            f"published {ON_8_GPUS_S * 1e3:.0f} ms"
        )


if __name__ == "__main__":
    main()
