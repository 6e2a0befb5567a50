"""What every command shares: --json, --debug, exit codes, and options of the same meaning."""

import functools
import os
import sys
from collections.abc import Callable
from itertools import takewhile
from typing import Any, TypeVar

import click

from nvmebench.cli.output import Output
from nvmebench.errors import InputError, NvmebenchError
from nvmebench.signals import INTERRUPTED_STATUS, received

# Values reach the public functions as the text that the user typed, and are validated there.
PATH = click.Path(readable=False)
Function = TypeVar("Function", bound=Callable[..., Any])

out_option = click.option("--out", type=PATH, metavar="RUN", help="Run folder. [default: nvmebench-runs/<time>]")
resume_option = click.option("--resume", type=PATH, metavar="RUN", help="Continue a run that was stopped.")
busy_option = click.option("--allow-busy", is_flag=True, help="Run even if the drive or a needed GPU is in use.")
ranks_option = click.option("--ranks", metavar="N", help="Ranks on this machine. [default: visible GPUs, else 1]")
nodes_option = click.option("--nodes", default="1", metavar="N", help="Nodes like this one in the job. [default: 1]")
stock_option = click.option(
    "--stock", is_flag=True, help="The config is for DeepSpeed alone, which spoils NVMe checkpoints, and not for `run`."
)
time_option = click.option("--time-budget", metavar="TIME", help="Hard limit on the command's time, such as 45s or 2m.")
model_option = click.option(
    "--model",
    metavar="M",
    help="Hugging Face folder, config.json or name, safetensors files, a profile's run, or a size such as 7B.",
)
_JOB_OPTIONS = (
    click.option("--inference", is_flag=True, help="The job runs forward passes only, with no optimizer."),
    click.option("--gradient-checkpointing", is_flag=True, help="The job repeats each layer in the backward pass."),
    click.option("--lora", metavar="RANK", help="The job trains only LoRA adapters of this rank."),
    click.option("--dtype", metavar="[bf16|fp16|fp32]", help="The parameters' precision. [default: the config's]"),
)


def guard_options(function: Function) -> Function:
    """Passes `timeout` and `unguarded`, for the commands that launch the user's job."""
    wait = "Longest wait for DeepSpeed to start, or for a step. [default: as long as the job moves data]"
    others = "Where the kernel cannot guard your files, let the job run programs other than Python, which may write."
    function = click.option("--unguarded", is_flag=True, help=others)(function)
    return click.option("--timeout", metavar="TIME", help=wait)(function)


def job_options(function: Function) -> Function:
    """Passes `inference`, `gradient_checkpointing`, `lora` and `dtype`, which `job_flags` validates."""
    for option in reversed(_JOB_OPTIONS):
        function = option(function)
    return function


class Command(click.Command):
    """With --json, even a usage error leaves one JSON document on standard output."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        output = Output(as_json="--json" in takewhile("--".__ne__, args))
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            output.document({"error": error.format_message(), "exit_code": error.exit_code})
            raise


class JobCommand(Command):
    """Passes the words after `--` as `command`, or None."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        own = list(takewhile("--".__ne__, args))
        job = args[len(own) + 1 :] if "--" in args else None
        # Release 0.1.0 took `--` as the end of the flags, before a config whose name starts with a dash.
        if job and len(job) == 1 and os.path.isfile(job[0]) and not os.access(job[0], os.X_OK):
            own, job = args, None
        rest = super().parse_args(ctx, own)
        ctx.params["command"] = job
        return rest


def nvmebench_command(
    name: str, *, takes_job: bool = False, failure_code: int = 1
) -> Callable[[Callable[..., int | None]], click.Command]:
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
                    message, code = f"Interrupted. {error}".strip(), INTERRUPTED_STATUS
                elif received:
                    message, code = "Interrupted.", INTERRUPTED_STATUS
                elif isinstance(error, NvmebenchError):
                    message, code = str(error), error.exit_code if isinstance(error, InputError) else failure_code
                else:
                    message, code = (
                        f"{type(error).__name__}: {error}. Run again with --debug to see where.",
                        failure_code,
                    )
            output.say(message if code == INTERRUPTED_STATUS else f"Error: {message}", "red")
            output.document({"error": message, "exit_code": code})
            sys.exit(code)

        command = click.command(name, cls=JobCommand if takes_job else Command)(run)
        command.params += [
            click.Option(["--json", "as_json"], is_flag=True, help="Print one JSON document and nothing else."),
            click.Option(["--debug"], is_flag=True, help="Show tracebacks."),
        ]
        return command

    return decorate
