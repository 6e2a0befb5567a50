"""nvmebench sweep"""

from collections.abc import Callable
from typing import Any

import click

from nvmebench.cli import common
from nvmebench.cli.common import PATH, SIZE, Parsed
from nvmebench.cli.output import Output
from nvmebench.workload import WORKLOAD_NAMES


def _axis(name: str, example: str) -> Callable[[Any], Any]:
    def parse(text: str) -> object:
        from nvmebench.sweep.definition import parse_axis

        return parse_axis(name, text)

    return click.option(f"--{name.replace('_', '-')}", type=Parsed("list", parse), help=f"Values to try: {example}")


@common.nvmebench_command("sweep")
@click.argument("directories", metavar="DIR...", nargs=-1, type=PATH)
@_axis("block_size", "256K,1M,8M")
@_axis("queue_depth", "8,32")
@_axis("parallelism", "1,4,8")
@_axis("single_submit", "false,true")
@_axis("overlap_events", "true,false")
@click.option("--io-size", type=SIZE, help="Bytes that each rank moves in one pass. [default: fitted to the drive]")
@click.option("--preset", metavar="NAME", help="quick, default, thorough or gds.")
@click.option("--spec", type=PATH, metavar="FILE", help="A sweep definition, or ds_nvme_tune's --sweep_config JSON.")
@click.option("--strategy", type=click.Choice(["race", "grid"]), help="[default: race]")
@click.option(
    "--config", type=PATH, metavar="FILE", help="Take the baseline and the workload from this DeepSpeed config."
)
@common.model_option
@click.option("--workload", type=click.Choice(WORKLOAD_NAMES), help="[default: the config's, else stream]")
@common.ranks_option
@click.option("--engine", type=click.Choice(["aio", "gds"]), help="[default: aio]")
@click.option(
    "--device", type=click.Choice(["cpu", "cuda"]), help="Where the tensors live. [default: cpu; cuda for gds]"
)
@common.time_option
@click.option("--write-budget", type=SIZE, help="Hard limit on bytes written. [default: 10G, more on fast drives]")
@common.out_option
@common.resume_option
@click.option("--no-huge-pages", is_flag=True, help="Skip the trial of transparent huge pages.")
@common.busy_option
@click.option("--dry-run", is_flag=True, help="Print the plan and stop.")
def command(output: Output, no_huge_pages: bool, **arguments: Any) -> int:
    """Measure a drive and pick its aio settings."""
    from nvmebench.cli.runs import show_run
    from nvmebench.runs.stored import to_document
    from nvmebench.sweep.options import SweepOptions
    from nvmebench.sweep.planning import forecast
    from nvmebench.sweep.run import run_sweep

    output.says_result = arguments["dry_run"]
    result = run_sweep(SweepOptions(huge_pages=not no_huge_pages, **arguments), output)
    if result and arguments["dry_run"]:
        output.document({**to_document(result.plan), "forecast": forecast(result.plan)})
    return show_run(output, result)
