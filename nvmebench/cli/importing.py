"""nvmebench import"""

import click

from nvmebench.cli.common import PATH, nvmebench_command, out_option
from nvmebench.cli.output import Output


@nvmebench_command("import")
@click.argument("log_dir", type=PATH)
@out_option
def command(output: Output, log_dir: str, out: str | None) -> int:
    """Turn existing ds_nvme_tune logs into a run."""
    from nvmebench.cli.runs import show_run
    from nvmebench.commands.tune.importing import import_logs

    return show_run(output, import_logs(log_dir, out=out, observer=output))
