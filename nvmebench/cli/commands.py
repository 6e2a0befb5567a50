"""All commands. Each imports its machinery only when it runs, so that --help answers at once."""

import click

from nvmebench import __version__
from nvmebench.cli import (
    apply,
    check,
    checkpoint,
    doctor,
    importing,
    init,
    optimize,
    profile,
    recheck,
    report,
    run,
    sweep,
    tune,
    verify,
)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="nvmebench")
def cli() -> None:
    """Benchmark and tune DeepSpeed's DeepNVMe I/O.

    \b
      nvmebench optimize -- deepspeed train.py --deepspeed ds_config.json
      nvmebench sweep /mnt/nvme
      nvmebench apply best.json ds_config.json
      nvmebench run --best best.json -- deepspeed train.py --deepspeed ds_config.json
    """


for module in (
    optimize,
    sweep,
    apply,
    run,
    init,
    check,
    profile,
    verify,
    recheck,
    report,
    tune,
    importing,
    doctor,
    checkpoint,
):
    cli.add_command(module.command)
