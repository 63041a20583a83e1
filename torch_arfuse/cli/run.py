"""``arfuse run``."""

import os
import sys
from typing import Any

import click

from ..launcher.start import Options, start
from ..switch import is_off

_INPUT = click.Path(exists=True, dir_okay=False)
_OUTPUT = click.Path(dir_okay=False, readable=False, writable=True)


def _absolute(context: click.Context, option: click.Parameter, path: str | None) -> str | None:
    return path and os.path.abspath(path)


def _file_option(name: str, kind: click.Path, text: str) -> Any:
    return click.option(name, type=kind, callback=_absolute, help=text)


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module, as in `python -m`.")
@click.option("--planner", metavar="NAME", help="How to group the gradients.")
@_file_option("--plan", _INPUT, "Run a saved plan, with no measuring.")
@click.option("--wire-dtype", metavar="DTYPE", help="Send gradients as, say, bfloat16. Lossy.")
@click.option("--route", metavar="NAME", help="Force this route wherever it applies.")
@_file_option("--topology", _INPUT, "In place of discovery: what `arfuse topo` reads.")
@_file_option("--links", _INPUT, "In place of the probe: from `arfuse probe`.")
@click.option("--packing/--no-packing", default=None, help="Force or forbid lossless packing.")
@click.option("--bucket-views", is_flag=True, help="As DDP's gradient_as_bucket_view=True.")
@click.option("--same-backward", is_flag=True, help="Promise that all ranks run one backward.")
@_file_option("--save-plan", _OUTPUT, "Save the plan when planning ends.")
@_file_option("--save-report", _OUTPUT, "Save the report then: .html, .json, or else text.")
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(
    script: str,
    arguments: tuple[str, ...],
    is_module: bool,
    save_plan: str | None,
    save_report: str | None,
    **settings: Any,
) -> None:
    """Run a training script, and fuse every DDP that it builds.

    Everything after SCRIPT goes to the script. Under torchrun, write:

    \b
        torchrun --nproc-per-node gpu -m torch_arfuse run train.py
    """
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise click.ClickException("run needs PYTHONPATH, so start Python without -E, -I and -S")
    if not (is_module or os.path.exists(script)):
        raise click.ClickException(f"there is no script {script!r}; for a module, put -m before it")
    if save_plan and save_plan == save_report:
        raise click.ClickException("--save-plan and --save-report need a file each")
    environment = dict(os.environ)  # before torch can add to it
    config = {name: value for name, value in settings.items() if value is not None}
    try:
        off = is_off()
        if config.keys() & {"planner", "wire_dtype", "route"}:
            # This import takes seconds, but a typo should not wait until the model has loaded.
            from ..config import Config

            Config(**config)
    except ValueError as error:
        raise click.ClickException(str(error)) from None
    target = ["-m", script] if is_module else [script]
    options = None if off else Options(config, save_plan, save_report)
    start([*target, *arguments], options, environment)
