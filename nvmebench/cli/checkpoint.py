"""nvmebench checkpoint"""

from typing import Any

import click

from nvmebench.cli import common
from nvmebench.cli.common import PATH
from nvmebench.cli.output import Output


@common.nvmebench_command("checkpoint")
@click.argument("directory", metavar="DIR", required=False, type=PATH)
@common.ranks_option
@click.option("--size", "size_bytes", metavar="SIZE", help="Bytes of model and optimizer state. [default: 256M]")
@click.option("--best", type=PATH, metavar="FILE", help="Tuned aio settings, for the drive's ceiling.")
@common.time_option
@click.option("--write-budget", "write_budget_bytes", metavar="SIZE", help="Hard limit on bytes written.")
@common.out_option
@common.resume_option
@common.busy_option
def command(output: Output, **arguments: Any) -> int:
    """Time checkpoint saves and loads for DDP and FSDP2."""
    from nvmebench.cli.runs import show_run
    from nvmebench.commands.checkpoint.experiment import time_checkpoints

    return show_run(output, time_checkpoints(observer=output, **arguments))
