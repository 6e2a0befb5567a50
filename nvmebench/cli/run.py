"""nvmebench run"""

import click

from nvmebench.cli import common
from nvmebench.cli.output import Output


@common.nvmebench_command("run")
@click.argument("words", metavar="-- COMMAND...", nargs=-1, type=click.UNPROCESSED)
@click.option("--best", type=common.PATH, metavar="FILE", help="Give the job this result's environment and CPUs.")
def command(output: Output, words: tuple[str, ...], best: str | None) -> None:
    """Train, with DeepSpeed's NVMe checkpoints repaired.

    COMMAND is your launch line, unchanged. It takes the place of this process, so its output, input, signals and exit
    code are its own. The job saves ordinary ZeRO-3 checkpoints, and resumes from them exactly.
    """
    from nvmebench.commands.run import become_job

    become_job(words, best)


# Flags after the program's name are the job's own, also where `--` is left out.
command.allow_interspersed_args = False
