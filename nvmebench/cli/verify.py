"""nvmebench verify"""

from typing import Any

import click

from nvmebench.cli import common
from nvmebench.cli.common import PATH
from nvmebench.cli.output import Output
from nvmebench.errors import InputError

_DEFAULT_PAIRS = "5"


@common.nvmebench_command("verify", takes_job=True)
@click.argument("config", metavar="CONFIG [-- COMMAND...]", required=False, type=PATH)
@click.option("--against", type=PATH, metavar="OLD_CONFIG", help="[default: CONFIG with DeepSpeed's aio defaults]")
@click.option("--checkpoint", is_flag=True, help="Test resuming and exporting a checkpoint, instead of timing steps.")
@click.option("--best", type=PATH, metavar="FILE", help="Give this result's env to CONFIG's side.")
@common.model_option
@common.job_options
@click.option("--ranks", metavar="N", help="Ranks on this machine. [default: a profile's, else 1]")
@click.option(
    "--steps", default="3", metavar="N", help="Timed steps in each process, or steps to a checkpoint. [default: 3]"
)
@click.option("--pairs", default=_DEFAULT_PAIRS, metavar="N", help="Pairs of processes. [default: 5]")
@click.option(
    "--size",
    "parameters",
    metavar="SIZE",
    help="Parameters in the synthetic model. [default: 32M a rank; 256M on a GPU; few with --checkpoint]",
)
@common.guard_options
@common.time_option
@click.option("--write-budget", metavar="SIZE", help="Hard limit on bytes written.")
@common.out_option
@common.resume_option
@common.busy_option
def command(
    output: Output, checkpoint: bool, against: str | None, pairs: str, command: list[str] | None, **arguments: Any
) -> int:
    """Time real ZeRO-Infinity steps with two configs, or test a config's checkpoints.

    The steps are those of a small synthetic job, or with COMMAND those of your own launch line.
    """
    from nvmebench.cli.runs import show_run
    from nvmebench.commands.verify.proof.planning import ProofPlanner, is_proof
    from nvmebench.commands.verify.verify import comparing_planner
    from nvmebench.runs.execute import execute, execute_alone

    if not checkpoint and not is_proof(arguments["resume"]):
        return show_run(
            output, execute(comparing_planner(command=command, against=against, pairs=pairs, **arguments), output)
        )
    if command is not None:
        raise InputError("--checkpoint tests a synthetic job, since yours may not save or resume. Leave out COMMAND.")
    if against is not None or pairs != _DEFAULT_PAIRS:
        flag = "--pairs" if against is None else "--against"
        raise InputError(f"--checkpoint tests one config, and times nothing. Leave out {flag}.")
    result = execute_alone(ProofPlanner(**arguments), output)
    return show_run(output, result) or int(not result.best or result.best.verdict != "passed")
