"""nvmebench init"""

from typing import Any

import click

from nvmebench.cli import common
from nvmebench.cli.output import Output
from nvmebench.errors import InputError


@common.nvmebench_command("init")
@common.model_option
@click.option("--nvme-path", metavar="DIR", help="Where to swap, if the job needs NVMe. [default: --best's]")
@common.job_options
@common.ranks_option
@common.nodes_option
@click.option("--ram", metavar="SIZE", help="The RAM that the job may take on a node. [default: what is available]")
@click.option("--gpu-memory", metavar="SIZE", help="The memory of each GPU. [default: that of the visible GPUs]")
@click.option("--best", metavar="FILE", help="A sweep's result, for the aio values.")
@click.option("--plain", is_flag=True, help='For a bare deepspeed.initialize: no "auto" values.')
@common.stock_option
@click.option("--fresh", is_flag=True, help="No checkpoint of the config that --output replaces has to be resumed.")
@click.option("--output", "target", metavar="FILE", help="Write here. [default: standard output]")
def command(output: Output, model: str | None, target: str | None, **arguments: Any) -> int:
    """Write a config that fits a model and this machine.

    It offloads no further than it must, and explains each choice. Nothing is trained or measured.
    """
    from nvmebench.commands.init import init_config

    if model is None:
        raise InputError("init needs to know the model. Give --model its folder, config.json or Hugging Face name.")
    result = init_config(model, output=target, **arguments)
    edit = result.edit
    # Where standard output is the config, all else goes to standard error.
    tell = output.result if edit else output.say
    if not edit:
        output.result(result.text.rstrip())
    tell(f"{result.explanation()}\n")
    output.warn_all(result.findings)
    if edit:
        backup = f" The old file is {edit.backup}." if edit.backup else ""
        tell(f"Wrote {edit.path}.{backup}" if edit.written else f"{edit.path} already holds this config.")
    if result.launch:
        lead = "The job starts only like this" if result.requires_run else "For the gain from huge pages, launch it so"
        tell("\n  ".join([f"{lead}, where COMMAND is your own launch line:", *result.launch]))
    if result.will_run:
        tell("Next, to measure the real job with it: nvmebench profile -- COMMAND")
    else:
        output.say("The job would fail on this machine until the errors above are mended.", "red")
    output.document({"will_run": result.will_run, **vars(result)})
    return 0 if result.will_run else 1
