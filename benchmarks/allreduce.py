"""The time of one allreduce by each route that the topology allows.

    python benchmarks/testbed.py --ranks-per-host 2 --rate 500mbit benchmarks/allreduce.py

Every round times each route once, in a fresh order.
"""

import argparse
import random
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
import torch.distributed as dist

from harness import Timed, setting, start_job
from torch_arfuse.comm import PATHS, Route, Routes
from torch_arfuse.comm.discovery import discover
from torch_arfuse.comm.groups import Lease
from torch_arfuse.comm.peers import Peers
from torch_arfuse.planning import FLAT
from torch_arfuse.topology import load


@dataclass
class Allreduce(Timed):
    route: Route
    message: torch.Tensor
    device: torch.device

    def step(self) -> None:
        self.route.sum(self.message, 1.0).wait()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--sizes", type=float, nargs="+", default=[0.0625, 2, 32], metavar="MIB")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--topology", help="a file, in place of discovery")
    args = parser.parse_args()
    device = start_job()
    peers = Peers(cast(dist.ProcessGroup, dist.group.WORLD), device)
    topology = discover(peers, load(args.topology) if args.topology else None)
    routes = Routes(topology, Lease(peers))
    routes.keep(PATHS)

    lines = ["| MiB | route | ms | quartiles | x flat |", "|---|---|---|---|---|"]
    shuffler = random.Random(0)
    for size_mb in args.sizes:
        message = torch.zeros(int(size_mb * 2**18), device=device)
        times_s: dict[str, list[float]] = {name: [] for name in routes.open}
        for _ in range(args.rounds + 1):
            for name in shuffler.sample(list(times_s), len(times_s)):
                timed = Allreduce(routes.new(name), message, device)
                times_s[name].append(timed.time_s(10 if device.type == "cuda" else 1))
        for name, (_, *kept_s) in times_s.items():
            low, middle, high = np.percentile(kept_s, (25, 50, 75)) * 1e3
            ratio = np.median(np.array(times_s[FLAT][1:]) / kept_s)
            lines.append(
                f"| {size_mb:g} | {name} | {middle:.2f} | {low:.2f}-{high:.2f} | {ratio:.2f} |"
            )
    if dist.get_rank() == 0:
        print("\n".join([*lines, setting(device)]))
    routes.keep(())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
