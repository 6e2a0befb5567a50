"""What every command shares: --json, --debug, exit codes, and options of the same meaning."""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from nvmebench.cli.output import Output
from nvmebench.errors import InputError, NvmebenchError
from nvmebench.units import parse_duration, parse_size

PATH = click.Path(path_type=Path, readable=False)
COUNT = click.IntRange(min=1)
_INTERRUPTED = 130


class Parsed(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    def __init__(self, name: str, parse: Callable[[str], Any]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except InputError as error:
            self.fail(str(error), param, ctx)


SIZE, DURATION = Parsed("size", parse_size), Parsed("time", parse_duration)
WORDS = Parsed("list", lambda text: tuple(word.strip().lower() for word in text.split(",") if word.strip()))

out_option = click.option("--out", type=PATH, metavar="RUN", help="Run folder. [default: nvmebench-runs/<time>]")
resume_option = click.option("--resume", type=PATH, metavar="RUN", help="Continue a run that was stopped.")
busy_option = click.option("--allow-busy", is_flag=True, help="Run even if the drive or a needed GPU is in use.")
ranks_option = click.option(
    "--ranks", type=COUNT, metavar="N", help="Ranks on this machine. [default: visible GPUs, else 1]"
)
time_option = click.option("--time-budget", type=DURATION, help="Hard limit on the command's time, such as 45s or 2m.")
model_option = click.option(
    "--model", metavar="M", help="Hugging Face folder or name, safetensors files, or a size such as 7B."
)


class Command(click.Command):
    """With --json, even a usage error leaves one JSON document on standard output."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        output = Output(as_json="--json" in args)
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            output.document({"error": error.format_message(), "exit_code": error.exit_code})
            raise


def nvmebench_command(name: str) -> Callable[[Callable[..., int | None]], click.Command]:
    """The function takes an Output first, and may return an exit code."""

    def decorate(function: Callable[..., int | None]) -> click.Command:
        @functools.wraps(function)
        def run(as_json: bool, debug: bool, **arguments: Any) -> None:
            output = Output(as_json=as_json)
            try:
                sys.exit(function(output, **arguments))
            except (Exception, KeyboardInterrupt) as error:
                output.close()
                if debug:
                    import traceback

                    output.say(getattr(error, "trace", "") + traceback.format_exc(), "red")
                if isinstance(error, KeyboardInterrupt):
                    message, code = f"Interrupted. {error}".strip(), _INTERRUPTED
                elif isinstance(error, NvmebenchError):
                    message, code = str(error), error.exit_code
                else:
                    message, code = f"{type(error).__name__}: {error}. Run again with --debug to see where.", 1
            output.say("Error: " * (code != _INTERRUPTED) + message, "red")
            output.document({"error": message, "exit_code": code})
            sys.exit(code)

        command = click.command(name, cls=Command)(run)
        command.params += [
            click.Option(["--json", "as_json"], is_flag=True, help="Print one JSON document and nothing else."),
            click.Option(["--debug"], is_flag=True, help="Show tracebacks."),
        ]
        return command

    return decorate
