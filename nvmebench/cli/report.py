"""nvmebench report"""

from pathlib import Path

import click

from nvmebench.cli.common import PATH, WORDS, nvmebench_command
from nvmebench.cli.output import Output


@nvmebench_command("report")
@click.argument("runs", metavar="RUN...", nargs=-1, required=True, type=PATH)
@click.option("--out", type=PATH, metavar="DIR", help="[default: the run's folder; nvmebench-comparison for several]")
@click.option("--format", "formats", type=WORDS, default="html", metavar="html,png,svg,md,csv", help="[default: html]")
def command(output: Output, runs: tuple[Path, ...], out: Path | None, formats: tuple[str, ...]) -> None:
    """Plot one run, or compare several.

    RUN is a run folder or its best.json.
    """
    from nvmebench.report.write import write_report

    result = write_report(runs, out=out, formats=formats)
    output.warn_all(result.findings)
    output.result("\n".join([result.headline, *map(str, result.files)]))
    output.document(result)
