"""The entry point. Commands import their machinery only when they run, so that --help answers at once."""

import signal
import sys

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
from nvmebench.cli.output import prepare_streams
from nvmebench.errors import Interrupted
from nvmebench.signals import STOP_SIGNALS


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


def _interrupt(*_: object) -> None:
    # Once a plain KeyboardInterrupt has left an `exec`, as during imports, `python -m` ignores our exit code.
    raise Interrupted


def main() -> None:
    prepare_streams()
    # The job of `run` inherits the signals that this process was told to ignore, unless they get a handler here.
    for number in () if sys.argv[1:2] == ["run"] else STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup keeps its meaning.
            signal.signal(number, _interrupt)
    cli(prog_name="nvmebench")
