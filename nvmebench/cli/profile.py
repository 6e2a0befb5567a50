"""nvmebench profile"""

from typing import Any

import click

from nvmebench.cli import common
from nvmebench.cli.output import Output


@common.nvmebench_command("profile")
@click.argument("words", metavar="-- COMMAND...", nargs=-1, type=click.UNPROCESSED)
@click.option("--steps", default="5", metavar="N", help="Steps to time, after two to warm up. [default: 5]")
@common.guard_options
@common.out_option
def command(output: Output, words: tuple[str, ...], **arguments: Any) -> int:
    """Run your own job for a few steps, and see where a step goes.

    COMMAND is your launch line, unchanged. The job swaps into a scratch folder, and whatever else it writes is
    discarded. Other commands take the run as --model.
    """
    from nvmebench.cli.runs import show_run
    from nvmebench.commands.profile.planning import profile_job

    result = profile_job(words, observer=output, **arguments)
    if result is None:
        output.document({"run": None})
    return show_run(output, result)


# Flags after the program's name are the job's own, also where `--` is left out.
command.allow_interspersed_args = False
