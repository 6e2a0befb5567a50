"""nvmebench check"""

from typing import Any

import click

from nvmebench.cli import common
from nvmebench.cli.output import Output


@common.nvmebench_command("check")
@click.argument("config")
@common.model_option
@common.job_options
@click.option("--training", is_flag=True, help="The job trains, although the config does not show it.")
@common.ranks_option
@common.nodes_option
@click.option("--ram", metavar="SIZE", help="The RAM of a node. [default: this machine's]")
@click.option("--best", metavar="FILE", help="A sweep's result, for I/O time and wear.")
@click.option("--fix", is_flag=True, help="Make the repairs that leave no room for doubt.")
@click.option("--fresh", is_flag=True, help="No existing checkpoint has to be resumed, so --fix may change more.")
@common.stock_option
@click.option("--ignore", multiple=True, metavar="CODE", help="Leave out the findings with this code. May be repeated.")
@click.option("--strict", is_flag=True, help="Exit with 1 on warnings too.")
def command(output: Output, config: str, **arguments: Any) -> int:
    """Say whether a config will run here, and what it will cost.

    CONFIG is JSON or YAML, a Python or shell script, a launcher's file, or - for standard input. Where a file has
    several configs, give FILE:NAME or FILE:LINE.
    """
    from nvmebench.commands.check import check_config

    result = check_config(config, **arguments)
    if result.edit:
        output.diff(result.edit.diff)
        for finding in result.fixed:
            output.result(f"{'fixed':<8}{finding.key}: {finding}", "green")
        output.result(f"Wrote {result.edit.path}. The old file is {result.edit.backup}.\n")
    output.checklist(result.findings)
    output.result(f"\n{result.details()}")
    colour = "red" if not result.passed else "green" if result.verdict == "runs" else "yellow"
    output.result(f"\n{result.conclusion()}", colour)
    output.document({"will_run": result.will_run, "verdict": result.verdict, "passed": result.passed, **vars(result)})
    return 0 if result.passed else 1
