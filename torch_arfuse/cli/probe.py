"""``arfuse probe``."""

import os
from typing import TYPE_CHECKING, cast

import click

from ..planning.profile import Profile

if TYPE_CHECKING:
    import torch

    from ..comm.peers import Peers


@click.command()
@click.option("--out", default="links.json", show_default=True, metavar="FILE")
@click.option(
    "--seconds",
    type=click.FloatRange(0.1, 600),
    default=10,
    show_default=True,
    help="For each route.",
)
def probe(out: str, seconds: float) -> None:
    """Measure the links, for Config(links=...) and `arfuse plan --links`. Run it under torchrun."""
    if "LOCAL_WORLD_SIZE" not in os.environ:
        raise click.ClickException(
            "run this under torchrun: torchrun --nproc-per-node gpu -m torch_arfuse probe"
        )
    import torch.distributed as dist

    from ..comm.peers import Peers

    device = start_job()
    try:
        peers = Peers(cast(dist.ProcessGroup, dist.group.WORLD), device)
        profile = _measure(peers, seconds)
    finally:
        dist.destroy_process_group()
    if peers.rank == 0:
        for route, link in profile.cost.links.items():
            rate = 1e-9 / link.s_per_byte
            click.echo(f"{route}: latency {link.latency_s * 1e6:.0f} us, {rate:.3g} GB/s, measured")
        try:
            profile.save(out)
        except OSError as error:
            raise click.ClickException(f"cannot save {out}: {error}") from None
        click.echo(
            f"Saved the links of {profile.ranks} rank(s) on {profile.hosts} host(s) to {out}"
        )


def start_job() -> "torch.device":
    """Join torchrun's job: on NCCL if every local rank has a GPU, else on Gloo and the CPU."""
    import torch
    import torch.distributed as dist

    if torch.cuda.device_count() < int(os.environ["LOCAL_WORLD_SIZE"]):
        dist.init_process_group("gloo")
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    return device


def _measure(peers: "Peers", seconds: float) -> Profile:
    import torch

    from ..comm import Routes
    from ..comm.discovery import discover
    from ..comm.groups import Lease
    from ..lifecycle.preparation import progress_between_timings, sweep_shown
    from ..probing import links as probing

    topology = discover(peers, None)
    routes = Routes(topology, Lease(peers))
    routes.keep(routes.promising())
    launches = {path: probing.summing(routes.new(path)) for path in routes.open}
    largest_bytes = probing.LARGEST_BYTES[peers.device.type]
    with progress_between_timings(peers, delay_s=0.0) as show:
        on_size = sweep_shown(show, list(launches), largest_bytes)
        cost = probing.probe(peers, launches, largest_bytes, None, seconds, on_size)
    routes.keep(())
    name = torch.cuda.get_device_name(peers.device) if peers.device.type == "cuda" else "cpu"
    return Profile(cost, peers.size, len(topology.hosts), name)
