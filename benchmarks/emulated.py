"""One device with real compute, whose collectives only take the time that a published curve gives.

    torchrun --nproc-per-node 1 benchmarks/emulated.py --links all_reduce_perf.txt gpt2

The results are emulated. No byte moves, so nothing slows compute down, and tables stay dense.
"""

import argparse
import copy
import random
import time
from collections.abc import Callable
from functools import partial
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

import contenders
from contenders import DEFAULT_DDP, NO_COMMUNICATION, OURS, Contender
from harness import hardware, start_job
from torch_arfuse.comm.lanes import new_lane
from torch_arfuse.comm.paths import Flat
from torch_arfuse.planning import FLAT, Link
from torch_arfuse.planning.profile import Profile
from torch_arfuse.trace import Clock
from workloads import WORKLOADS


class DelayedRoute:
    def __init__(self, link: Link, device: torch.device) -> None:
        self._link, self._device, self._lane = link, device, new_lane(device)
        if device.type == "cuda":
            clock, cycles = Clock(device), 10**9
            torch.cuda._sleep(cycles)  # until the clock rate has risen
            start = clock.mark()
            torch.cuda._sleep(cycles)
            self._cycles_per_s = cycles / clock.between_s(start, clock.mark())

    def launch(
        self, tensor: Tensor, then: Callable[[], object] = lambda: None
    ) -> Callable[[], object]:
        def transfer() -> None:
            time_s = float(self._link.time_s(tensor.nbytes))
            if tensor.is_cuda:
                torch.cuda._sleep(int(time_s * self._cycles_per_s))
            else:
                time.sleep(time_s)
            then()

        self._lane.follow_caller()
        return self._lane.submit(transfer)

    def ddp(self, module: nn.Module, cap_mb: int | None) -> nn.Module:
        def hook(_: object, bucket: dist.GradBucket) -> Future[Tensor]:
            done: Future[Tensor] = Future(devices=[self._device] if bucket.buffer().is_cuda else [])
            self.launch(bucket.buffer(), partial(done.set_result, bucket.buffer()))
            return done

        model = DistributedDataParallel(
            module, bucket_cap_mb=cap_mb, gradient_as_bucket_view=bool(cap_mb)
        )
        model.register_comm_hook(None, hook)
        return model


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--links", required=True, help="from all_reduce_perf or `arfuse probe`")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--caps", type=int, nargs="*", default=[4, 25, 100], metavar="MB")
    args = parser.parse_args()
    profile, device = Profile.load(args.links), start_job()
    if dist.get_world_size() > 1:
        parser.error("run one rank; with several, benchmarks/train.py measures real links")
    route = DelayedRoute(profile.cost.links[FLAT], device)
    field = {
        NO_COMMUNICATION: contenders.BASIC[NO_COMMUNICATION],
        DEFAULT_DDP: Contender(partial(route.ddp, cap_mb=None)),
        **{f"DDP {cap} MB, views": Contender(partial(route.ddp, cap_mb=cap)) for cap in args.caps},
        OURS: contenders.ours(),
    }
    model, batch = WORKLOADS[args.workload].model(), WORKLOADS[args.workload].batch
    mock.patch.object(Flat, "launch_sum", route.launch).start()
    trainers = {k: c.trainer(copy.deepcopy(model), batch, device) for k, c in field.items()}
    for trainer in trainers.values():
        trainer.warm_up()
    steps_s: dict[str, list[float]] = {label: [] for label in trainers}
    for _ in range(args.rounds):
        for label in random.sample(list(trainers), len(trainers)):
            steps_s[label].append(trainers[label].time_s(10 if device.type == "cuda" else 1))
    print("| contender | emulated ms | x default |\n|---|---|---|")
    for label, times_s in steps_s.items():
        ratio = np.median(np.divide(steps_s[DEFAULT_DDP], times_s))
        print(f"| {label} | {np.median(times_s) * 1e3:.1f} | {ratio:.3f} |")
    print(f"Emulated: {profile.ranks} ranks from {args.links}, compute on {hardware(device)}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
