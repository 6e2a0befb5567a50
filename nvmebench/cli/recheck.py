"""nvmebench recheck"""

from typing import Any

import click

from nvmebench.cli import common
from nvmebench.cli.common import PATH
from nvmebench.cli.output import Output

# Exit code 1 is for `slower` alone, so that a health check can act on it.
_NOT_MEASURED = 3


@common.nvmebench_command("recheck", failure_code=_NOT_MEASURED)
@click.argument("run", type=PATH)
@click.argument("directories", metavar="[DIR...]", nargs=-1, type=PATH)
@click.option("--tolerance", default="15", metavar="PERCENT", help="The loss that still passes. [default: 15]")
@common.out_option
@click.option("--allow-busy", is_flag=True, help="Measure even if the drive is in use. A loss is then inconclusive.")
def command(output: Output, **arguments: Any) -> int:
    """Say whether a drive has become slower since a stored run.

    RUN is a run of sweep, tune or recheck, and DIR defaults to where it measured. Exits with 1 only if the drive is
    slower, and with 3 if it could not be measured.
    """
    from nvmebench.cli.runs import show_run
    from nvmebench.commands.recheck.planning import recheck_run

    result = recheck_run(observer=output, **arguments)
    failed = show_run(output, result)
    return 1 if result and result.best and result.best.verdict == "slower" else _NOT_MEASURED if failed else 0
