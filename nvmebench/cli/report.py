"""nvmebench report"""

import click

from nvmebench.cli.common import PATH, nvmebench_command
from nvmebench.cli.output import Output


@nvmebench_command("report")
@click.argument("runs", metavar="RUN...", nargs=-1, required=True, type=PATH)
@click.option("--out", type=PATH, metavar="DIR", help="[default: the run's folder; nvmebench-comparison for several]")
@click.option("--format", "formats", default="html", metavar="html,png,svg,md,csv,prom", help="[default: html]")
def command(output: Output, runs: tuple[str, ...], out: str | None, formats: str) -> None:
    """Plot one run, or compare several.

    RUN is a run folder or its best.json.
    """
    from nvmebench.commands.report import write_report

    result = write_report(runs, out=out, formats=formats)
    output.warn_all(result.findings)
    output.result("\n".join([result.headline, *map(str, result.files)]))
    output.document(result)
