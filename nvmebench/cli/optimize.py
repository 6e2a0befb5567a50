"""nvmebench optimize"""

from typing import Any

import click

from nvmebench.cli import common
from nvmebench.cli.common import PATH
from nvmebench.cli.output import Output


@common.nvmebench_command("optimize", takes_job=True)
@click.argument("config", metavar="[CONFIG] [-- COMMAND...]", required=False, type=PATH)
@common.model_option
@common.job_options
@click.option("--ranks", metavar="N", help="Ranks on this machine, for --model. [default: visible GPUs, else 1]")
@click.option("--ram", metavar="SIZE", help="The most RAM for all ranks. [default: what is free, less a margin]")
@click.option("--gpu-memory", metavar="SIZE", help="The most memory on each GPU. [default: what the job takes now]")
@click.option("--best", type=PATH, metavar="FILE", help="Start from these aio values. [default: a short sweep]")
@click.option("--nvme-path", metavar="DIR", help="Where to swap, if the config swaps nothing yet.")
@click.option("--keep-layout", is_flag=True, help="Try only what keeps existing checkpoints loadable.")
@click.option("--allow-pipelining", is_flag=True, help="Try pipelining, which spoils exported weights without `run`.")
@common.stock_option
@click.option("--steps", default="3", metavar="N", help="Steps to time in a launch, after two. [default: 3]")
@common.guard_options
@common.time_option
@click.option("--write-budget", metavar="SIZE", help="Hard limit on bytes written.")
@common.out_option
@common.resume_option
@common.busy_option
@click.option("--dry-run", is_flag=True, help="Print the plan and stop.")
def command(output: Output, **arguments: Any) -> int:
    """Make a job faster, or make it fit, by its config.

    COMMAND is your launch line, unchanged. It is run for a few steps with each candidate, swaps into a scratch folder,
    and whatever else it writes is discarded. Without a script, give CONFIG and --model.
    """
    from nvmebench.cli.runs import show_run
    from nvmebench.commands.optimize.planning import optimize_job
    from nvmebench.stored import to_document

    output.says_result = arguments["dry_run"]
    result = optimize_job(observer=output, **arguments)
    if arguments["dry_run"]:
        output.document(to_document(result.plan))
    return show_run(output, result)
