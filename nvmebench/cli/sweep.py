"""nvmebench sweep"""

from collections.abc import Callable
from typing import Any

import click

from nvmebench.cli import common
from nvmebench.cli.common import PATH
from nvmebench.cli.output import Output
from nvmebench.knobs import AXES, flag_of
from nvmebench.workload import WORKLOAD_NAMES


def _axis_options(function: Callable[..., int]) -> Callable[..., int]:
    for axis, knob in reversed(AXES.items()):
        function = click.option(flag_of(axis), metavar="LIST", help=f"Values to try: {knob.example}")(function)
    return function


@common.nvmebench_command("sweep")
@click.argument("directories", metavar="DIR...", nargs=-1, type=PATH)
@_axis_options
@click.option(
    "--io-size", metavar="SIZE", help="Bytes that each rank moves in one pass. [default: fitted to the drive]"
)
@click.option("--preset", metavar="NAME", help="quick, default, thorough or gds.")
@click.option("--spec", type=PATH, metavar="FILE", help="A sweep definition, or ds_nvme_tune's --sweep_config JSON.")
@click.option("--strategy", metavar="[race|grid]", help="[default: race]")
@click.option(
    "--config", type=PATH, metavar="FILE", help="Take the baseline and the workload from this DeepSpeed config."
)
@common.model_option
@common.job_options
@click.option("--workload", metavar=f"[{'|'.join(WORKLOAD_NAMES)}]", help="[default: the config's, else stream]")
@common.ranks_option
@click.option("--engine", metavar="[aio|gds]", help="[default: aio]")
@click.option("--device", metavar="[cpu|cuda]", help="Where the tensors live. [default: cpu; cuda for gds]")
@common.time_option
@click.option("--write-budget", metavar="SIZE", help="Hard limit on bytes written. [default: 10G, more on fast drives]")
@common.out_option
@common.resume_option
@click.option("--no-huge-pages", is_flag=True, help="Skip the trial of transparent huge pages.")
@common.busy_option
@click.option("--dry-run", is_flag=True, help="Print the plan and stop.")
def command(output: Output, no_huge_pages: bool, **arguments: Any) -> int:
    """Measure a drive and pick its aio settings."""
    from nvmebench.cli.runs import show_run
    from nvmebench.commands.sweep.command import run_sweep
    from nvmebench.commands.sweep.forecast import forecast
    from nvmebench.drive.options import SweepOptions
    from nvmebench.stored import to_document

    output.says_result = arguments["dry_run"]
    result = run_sweep(SweepOptions(huge_pages=not no_huge_pages, **arguments), output)
    if result and arguments["dry_run"]:
        output.document({**to_document(result.plan), "forecast": forecast(result.plan)})
    return show_run(output, result)
