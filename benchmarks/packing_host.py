"""The time that a GPU's host takes to launch a packed allreduce, beside a raw one.

    torchrun --nproc-per-node 4 benchmarks/packing_host.py

The host does not wait for the device here, so the ranks may share one GPU.
"""

import time
from statistics import median

import torch
import torch.distributed as dist

from harness import hardware, start_job
from torch_arfuse.comm import Peers, Routes
from torch_arfuse.comm.discovery import discover
from torch_arfuse.comm.groups import Lease

CHUNKS, CHUNK_VALUES, ROUNDS = 4, 2**22, 9


def main() -> None:
    device = start_job(share_gpus=True)
    peers = Peers(dist.group.WORLD, device)  # type: ignore[arg-type]
    routes = Routes(discover(peers, None), Lease(peers))
    routes.connect([("flat", "packed")])
    gradients = torch.randn(CHUNKS * CHUNK_VALUES, device=device).bfloat16().float()
    cases = {
        f"{encoding}, in {groups} group(s)": [routes.new(encoding=encoding) for _ in range(groups)]
        for encoding, groups in (("raw", CHUNKS), ("packed", CHUNKS), ("packed", 1))
    }
    times_s: dict[str, list[float]] = {label: [] for label in cases}
    for _ in range(ROUNDS):
        for label, own in cases.items():
            parts = gradients.clone().chunk(len(own))
            start_s = time.perf_counter()
            transfers = [r.sum(part, 1 / peers.size) for r, part in zip(own, parts, strict=True)]
            times_s[label].append((time.perf_counter() - start_s) / CHUNKS)
            for transfer in transfers:
                transfer.confirm()
                transfer.wait()
            torch.cuda.synchronize()
    if peers.rank == 0:
        cells = "; ".join(f"{label}: {median(each) * 1e6:.0f}" for label, each in times_s.items())
        print(f"{peers.size} ranks, us for each 16 MiB: {cells}. Measured on {hardware(device)}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
