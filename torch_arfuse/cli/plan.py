"""``arfuse plan``."""

import contextlib
import json
from typing import Any

import click

from ..offline.cluster import DEFAULT_GPUS, DEFAULT_NETWORK_GBPS, MOST_GPUS, cluster_of
from ..offline.devices import DEVICES
from ..offline.errors import ModelError, SettingError
from ..offline.setting import Setting
from ..planning.profile import Profile, ProfileError
from ..progress import progress
from ..topology import TopologyError, load

_HUB = "hf:"
_HUB_OPTIONS = ("batch", "seq", "image_size", "dtype")


def _number(name: str, metavar: str, least: float, most: float, help: str) -> Any:
    """Declare a numeric option whose bad values get one line. A whole ``least`` makes it whole."""
    kind = type(least)

    def parse(context: click.Context, option: click.Parameter, text: str | None) -> float | None:
        if text is None:
            return None
        with contextlib.suppress(ValueError):
            if least <= (value := kind(text)) <= most:
                return value
        raise click.ClickException(
            f"{name} must be a {'whole ' * (kind is int)}number from {least:,} to {most:,}, "
            f"not {text!r:.40}"
        )

    return click.option(name, metavar=metavar, callback=parse, help=help)


@click.command()
@click.argument("target", metavar="MODEL")
@_number("--batch", "N", 1, 10**6, "For hf:, the samples on each GPU.")
@_number("--seq", "N", 1, 10**7, "For hf:, the tokens in a sample.")
@_number("--image-size", "N", 1, 10**5, "For hf:, the side of an image, in pixels.")
@click.option(
    "--dtype",
    type=click.Choice(["float32", "bfloat16", "float16"]),
    help="For hf:, the type of the weights.",
)
@click.option("--autocast", is_flag=True, help="The model trains under 16-bit autocast.")
@click.option("--tf32", is_flag=True, help="Matrix products in fp32 may use TF32.")
@click.option("--same-backward", is_flag=True, help="As Config(same_backward=True).")
@click.option("--device", metavar="NAME", help=f"One of {', '.join(DEVICES)}.")
@_number("--tflops", "RATE", 0.001, 10**4, "The sustained arithmetic rate of a device.")
@_number("--step-ms", "TIME", 0.01, 3_600_000, "A measured step on one device, without DDP.")
@click.option(
    "--links", metavar="FILE", help="From `arfuse probe`, or nccl-tests' all_reduce_perf."
)
@click.option("--topology", metavar="FILE", help="One node, in a file that `arfuse topo` reads.")
@_number("--gpus", "N", 1, MOST_GPUS, f"In each node. With no file, the default is {DEFAULT_GPUS}.")
@_number("--nodes", "N", 1, MOST_GPUS, f"Extrapolate, to at most {MOST_GPUS} GPUs.")
@_number(
    "--bus-gbps",
    "GBIT/S",
    0.01,
    10**5,
    "The bus bandwidth inside a node, in gigabits per second: 8 times nccl-tests' busbw.",
)
@_number(
    "--network-gbps",
    "GBIT/S",
    0.01,
    10**5,
    f"Each node's network, in gigabits per second. The default is {DEFAULT_NETWORK_GBPS:g}.",
)
@click.option("--out", metavar="FILE", help="Save the plan, for Config(plan=...).")
@click.option("--html", metavar="FILE", help="Save the report as a page.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with times in seconds.")
def plan(
    target: str,
    links: str | None,
    topology: str | None,
    step_ms: float | None,
    out: str | None,
    html: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Predict a model's step on a cluster. Needs no GPU and no process group.

    MODEL is hf:NAME, for a model on the Hugging Face Hub or in a folder, or MODULE:FUNCTION. The
    function returns (model, example_inputs): a tensor, a tuple of arguments, or a dict of keyword
    arguments, for one rank. The model's parameters take no memory.
    """
    sizes = {name: value for name in _HUB_OPTIONS if (value := options.pop(name))}
    try:
        if sizes and not target.startswith(_HUB):
            option = next(iter(sizes)).replace("_", "-")
            raise SettingError(f"--{option} has no effect: it is for an hf: model")
        setting = Setting(
            None if links is None else Profile.load(links),
            None if topology is None else load(topology),
            step_s=step_ms and step_ms / 1e3,
            **options,
        )
        # These fail before the seconds that importing torch takes.
        setting.chosen_device()
        if not cluster_of(setting).extrapolated and links and topology and not html:
            raise SettingError("--topology has no effect: --links measured the same GPUs")
        with progress() as show:
            show("importing torch", 0.0)
            from ..offline.forecast import forecast
            from ..offline.hub import HubModel
            from ..offline.model import Model

            show("building the model", 0.25)
            if target.startswith(_HUB):
                model = HubModel(target.removeprefix(_HUB), **sizes).build(setting.autocast)
            else:
                model = Model.named(target)
            answer = forecast(model, setting, lambda doing, done: show(doing, 0.5 + done / 2))
            if out:
                answer.report.plan.save(out)
            if html:
                answer.save_html(html)
    except (ModelError, SettingError, ProfileError, TopologyError, OSError) as error:
        raise click.ClickException(str(error)) from None
    click.echo(json.dumps(answer.as_dict()) if as_json else str(answer))
