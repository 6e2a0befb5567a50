"""nvmebench tune"""

from collections.abc import Callable
from typing import Any

import click

from nvmebench.cli import common
from nvmebench.cli.common import PATH
from nvmebench.cli.output import Output


def _theirs(name: str, **settings: Any) -> Callable[[Any], Any]:
    """One of ds_nvme_tune's flags, also spelled with hyphens."""
    return click.option(*dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"]), name, **settings)


@common.nvmebench_command("tune")
@click.argument("directories", metavar="DIR...", nargs=-1, type=PATH)
@_theirs("nvme_dir", type=PATH, multiple=True, metavar="DIR", help="The same as giving DIR.")
@_theirs("sweep_config", type=PATH, metavar="FILE", help="The grid. [default: its 64 settings]")
@_theirs("io_size", metavar="SIZE", default="400M", help="[default: 400M]")
@_theirs("loops", default="1", metavar="N", help="[default: 1]")
@_theirs("gpu", is_flag=True, help="Move GPU tensors.")
@_theirs("gds", is_flag=True, help="Use GPUDirect Storage; needs --gpu.")
@_theirs("no_read", is_flag=True, help="Measure writes only.")
@_theirs("no_write", is_flag=True, help="Measure reads only.")
@click.option(
    "--timeout", "timeout_seconds", metavar="TIME", default="10m", help="For each measurement. [default: 10m]"
)
@common.out_option
@common.resume_option
@common.busy_option
def command(output: Output, directories: tuple[str, ...], nvme_dir: tuple[str, ...], **arguments: Any) -> int:
    """Run ds_nvme_tune, then confirm its leaders."""
    from nvmebench.cli.runs import show_run
    from nvmebench.commands.tune.command import TuneOptions, run_tune

    return show_run(output, run_tune(TuneOptions((*nvme_dir, *directories), **arguments), output))
