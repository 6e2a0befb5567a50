"""Making a click command from a model of options, with --json, --debug and the exit codes that all commands share."""

import sys
import traceback
from collections.abc import Callable
from itertools import takewhile
from typing import Any

import click
from pydantic.fields import FieldInfo

from nvmebench.cli.output import Output
from nvmebench.errors import InputError, NvmebenchError
from nvmebench.flags import LAUNCH_LINE, Flag, Model
from nvmebench.signals import INTERRUPTED_STATUS, received


class _Command(click.Command):
    # Whether the words after `--` are a launch line, beside the positional arguments before it.
    splits_at_dashes = False

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """With --json, even a usage error leaves one JSON document on standard output."""
        own = list(takewhile("--".__ne__, args))
        try:
            rest = super().parse_args(ctx, list(own if self.splits_at_dashes else args))
        except click.UsageError as error:
            Output(as_json="--json" in own).document({"error": error.format_message(), "exit_code": error.exit_code})
            raise
        if self.splits_at_dashes and "--" in args:
            ctx.params["command"] = args[len(own) + 1 :]
        return rest


def _parameter(name: str, flag: Flag, field: FieldInfo) -> click.Parameter:
    """It gives the text as it was typed, or nothing if it was left out. The model parses that, and has the defaults."""
    if flag.is_positional:
        is_required = field.is_required() and flag.name != LAUNCH_LINE  # An empty launch line has its own message.
        nargs = -1 if flag.many else 1
        return click.Argument([name], metavar=flag.metavar, nargs=nargs, required=is_required, type=click.UNPROCESSED)
    # The flags of ds_nvme_tune have underscores, and are taken with hyphens too.
    spellings = [*dict.fromkeys([flag.name, flag.name.replace("_", "-")]), name]
    if flag.is_switch:
        return click.Option(spellings, is_flag=True, help=flag.help)
    default = f" [default: {flag.spell(field.default)}]" if field.default else ""
    return click.Option(spellings, metavar=flag.metavar, multiple=flag.many, help=f"{flag.help}{default}")


def _options(model: type[Model], typed: dict[str, Any]) -> Model:
    values = {}
    for name, value in typed.items():
        if value is True:
            values[name] = not model.model_fields[name].default
        elif value not in (None, False):
            values[name] = value
    return model(**values)


def _failure(error: BaseException, failure_code: int) -> tuple[str, int]:
    """The message and the exit code."""
    if isinstance(error, KeyboardInterrupt):
        return f"Interrupted. {error}".strip(), INTERRUPTED_STATUS
    if received:
        return "Interrupted.", INTERRUPTED_STATUS
    if isinstance(error, NvmebenchError):
        return str(error), error.exit_code if isinstance(error, InputError) else failure_code
    return f"{type(error).__name__}: {error}. Run again with --debug to see where.", failure_code


def command_of(
    group: click.Group, name: str, model: type[Model], *, failure_code: int = 1
) -> Callable[[Callable[[Model, Output], int | None]], click.Command]:
    """The function may return an exit code. Its docstring is the command's help."""

    def decorate(function: Callable[[Model, Output], int | None]) -> click.Command:
        def run(as_json: bool, debug: bool, **typed: Any) -> None:
            output = Output(as_json=as_json)
            try:
                sys.exit(function(_options(model, typed), output))
            except (Exception, KeyboardInterrupt) as error:
                output.close()
                if debug:
                    output.say(getattr(error, "trace", "") + traceback.format_exc(), "red")
                message, code = _failure(error, failure_code)
            output.say(message if code == INTERRUPTED_STATUS else f"Error: {message}", "red")
            output.document({"error": message, "exit_code": code})
            sys.exit(code)

        flags = {field: flag for field, flag in model.flags().items() if flag.help is not None}
        positional = [flag.name for flag in flags.values() if flag.is_positional]
        command = _Command(name, callback=run, help=function.__doc__)
        if positional == [LAUNCH_LINE]:  # Flags after the program's name are the job's own, also without `--`.
            command.allow_interspersed_args = False
        elif LAUNCH_LINE in positional:
            command.splits_at_dashes = True
            del flags["command"]
        command.params = [
            *(_parameter(field, flag, model.model_fields[field]) for field, flag in flags.items()),
            click.Option(["--json", "as_json"], is_flag=True, help="Print one JSON document and nothing else."),
            click.Option(["--debug"], is_flag=True, help="Show tracebacks."),
        ]
        group.add_command(command)
        return command

    return decorate
