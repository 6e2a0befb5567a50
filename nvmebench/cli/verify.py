"""nvmebench verify"""

from pathlib import Path
from statistics import median
from typing import Any

import click

from nvmebench.cli import common
from nvmebench.cli.common import COUNT, PATH
from nvmebench.cli.output import Output

_SENTENCES = {"improved": "Faster", "slower": "Slower", "no-gain": "No difference shown"}


@common.nvmebench_command("verify")
@click.argument("config", type=PATH)
@click.option("--against", type=PATH, metavar="OLD_CONFIG", help="[default: CONFIG with DeepSpeed's aio defaults]")
@click.option("--best", type=PATH, metavar="FILE", help="Give this result's env to CONFIG's side.")
@common.model_option
@click.option("--steps", type=COUNT, default=3, metavar="N", help="Timed steps in each process. [default: 3]")
@click.option("--pairs", type=click.IntRange(min=2), default=5, metavar="N", help="Pairs of processes. [default: 5]")
@click.option(
    "--size", "parameters", type=common.SIZE, help="Parameters in the synthetic model. [default: 32M; 256M on a GPU]"
)
@common.busy_option
def command(output: Output, config: Path, **arguments: Any) -> None:
    """Time real ZeRO-Infinity steps with two configs."""
    from nvmebench.training.verify import verify_config

    result = verify_config(config, observer=output, **arguments)
    output.warn_all(result.findings)
    sides = (result.config, result.against)
    rows = [(side.name, f"{median(side.step_seconds):.3f} s", f"{side.io_share:.0%}") for side in sides]
    output.table([("Config", "Step", "Waiting for I/O"), *rows])
    output.result(
        f"\n{_SENTENCES[result.verdict]}: {config} steps at {result.gain} the speed of {result.against.name}."
    )
    output.result(f"The losses {'agree' if result.losses_agree else 'differ'}.")
    output.document(result)
