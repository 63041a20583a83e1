"""Run a script under torchrun on several hosts emulated on this Linux machine. Needs root.

Each host is a network namespace, joined to the others by a veth pair on a bridge, with a token
bucket on its uplink. For example:

    python benchmarks/testbed.py --hosts 2 --rate 1gbit benchmarks/train.py resnet50

With --wiring, each GPU of a topology file is a host. Its NVLinks become cables of their own, and
its uplink stands for PCIe.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import combinations

from torch_arfuse.topology import Topology, load

INTERFACE = "uplink"


def address(host: int) -> str:
    """Reachable only from the testbed's own namespaces."""
    return f"10.77.0.{host + 1}"


def run(command: str) -> None:
    subprocess.run(command.split(), check=True)


@contextmanager
def namespace(name: str) -> Iterator[str]:
    run(f"ip netns add {name}")
    try:
        yield name
    finally:
        run(f"ip netns delete {name}")


@contextmanager
def network(hosts: int, rate: str | None) -> Iterator[list[str]]:
    """Yield one namespace name per host."""
    prefix = f"arfuse{os.getpid()}"
    with ExitStack() as stack:
        switch = stack.enter_context(namespace(f"{prefix}-switch"))
        run(f"ip -n {switch} link add name hub mtu 9000 up type bridge")
        names = [stack.enter_context(namespace(f"{prefix}-{host}")) for host in range(hosts)]
        for host, name in enumerate(names):
            peer = f"peer name port{host} mtu 9000 netns {switch}"
            run(f"ip -n {name} link add {INTERFACE} mtu 9000 type veth {peer}")
            run(f"ip -n {switch} link set port{host} master hub up")
            run(f"ip -n {name} address add {address(host)}/24 dev {INTERFACE}")
            run(f"ip -n {name} link set {INTERFACE} up")
            run(f"ip -n {name} link set lo up")
            if rate:
                shape(name, INTERFACE, rate)
        yield names


def shape(name: str, interface: str, rate: str) -> None:
    run(f"tc -n {name} qdisc add dev {interface} root tbf rate {rate} burst 256kb latency 100ms")


def wire(names: list[str], topology: Topology, nvlink_mbit: int) -> None:
    for a, b in combinations(range(len(names)), 2):
        if nvlinks := topology.nvlinks(a, b):
            peer = f"peer name to{a} mtu 9000 netns {names[b]}"
            run(f"ip -n {names[a]} link add to{b} mtu 9000 type veth {peer}")
            for here, there in ((a, b), (b, a)):
                run(f"ip -n {names[here]} link set to{there} up")
                shape(names[here], f"to{there}", f"{nvlinks * nvlink_mbit}mbit")
            for here, there in ((a, b), (b, a)):
                way = f"dev to{there} src {address(here)}"
                run(f"ip -n {names[here]} route add {address(there)}/32 {way}")


def launch(names: list[str], ranks_per_host: int, script: list[str], label: str) -> int:
    """One torchrun per host. The first to fail ends the others."""
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": INTERFACE,
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "TORCH_CPP_LOG_LEVEL": "ERROR",  # the hosts have no names to look up
        "ARFUSE_TESTBED": label,
    }
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={len(names)}"]
    torchrun += [f"--nproc-per-node={ranks_per_host}", f"--master-addr={address(0)}"]
    processes = [
        subprocess.Popen(
            ["ip", "netns", "exec", name, *torchrun, f"--node-rank={host}", *script],
            env=environment,
        )
        for host, name in enumerate(names)
    ]
    try:
        while True:
            codes = [process.poll() for process in processes]
            if any(codes) or None not in codes:
                return int(any(codes))
            time.sleep(0.5)
    finally:
        for process in processes:
            process.terminate()
        for process in processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()  # a torchrun that is waiting for a dead peer ignores the first signal


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--hosts", type=int, default=2)
    parser.add_argument("--ranks-per-host", type=int, default=1)
    parser.add_argument("--rate", help="of each uplink, in tc's words (1gbit); default: unshaped")
    parser.add_argument("--wiring", type=load, metavar="FILE", help="in place of --hosts")
    parser.add_argument("--nvlink-mbit", type=int, default=100, help="the rate of one NVLink")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")
    args = parser.parse_args()
    if not args.script:
        parser.error("name a script to run")
    if os.geteuid() != 0:
        parser.error("creating network namespaces needs root")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the namespaces go too
    hosts = len(args.wiring) if args.wiring else args.hosts
    label = f"{hosts} hosts x {args.ranks_per_host} rank(s), {args.rate or 'unshaped'}"
    with network(hosts, args.rate) as names:
        if args.wiring:
            wire(names, args.wiring, args.nvlink_mbit)
            label += f", {args.nvlink_mbit}mbit for each NVLink"
        return launch(names, args.ranks_per_host, args.script, label)


if __name__ == "__main__":
    sys.exit(main())
