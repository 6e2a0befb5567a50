"""nvmebench apply"""

import sys
from typing import Any

import click

from nvmebench.cli.common import nvmebench_command, stock_option
from nvmebench.cli.output import Output


@nvmebench_command("apply")
@click.argument("best")
@click.argument("config")
@click.option("--dry-run", is_flag=True, help="Show the diff and write nothing.")
@click.option(
    "--output", "target", metavar="FILE", help="Write here, or with - to standard output, and leave CONFIG alone."
)
@click.option("--offload", default="", metavar="optimizer,param", help="Turn NVMe offload on for these.")
@click.option("--nvme-path", metavar="DIR", help="Set nvme_path, even where there is one.")
@click.option(
    "--keep-layout", is_flag=True, help="Keep swap threshold and parallelism even where a resume allows others."
)
@click.option("--fresh", is_flag=True, help="No existing checkpoint has to be resumed.")
@stock_option
@click.option("--force", is_flag=True, help="Write BEST's values whatever the risk.")
@click.option("--deepspeed-version", metavar="V", help="The version that the job runs. [default: the one installed]")
def command(output: Output, best: str, config: str, target: str | None, **arguments: Any) -> None:
    """Write the settings into a DeepSpeed config.

    BEST is a best.json, a run folder, a file with {"aio": {...}}, or what ds_nvme_tune printed. CONFIG is JSON or
    YAML, a Python or shell script, or a launcher's file. Where it has several configs, give FILE:NAME or FILE:LINE.
    Either may be - for standard input.
    """
    from nvmebench.commands.apply.command import apply_settings

    result = apply_settings(best, config, output=target, **arguments)
    edit = result.edit
    # Where standard output is the edited config, all else goes to standard error.
    tell = output.result if result.text is None else output.say
    output.warn_all(finding for finding in result.findings if finding.code.startswith("checkpoint-"))
    if result.text is None:
        output.diff(edit.diff)
    elif not output.as_json:
        sys.stdout.buffer.write(result.text.encode("utf-8", "surrogateescape"))
    output.warn_all(result.findings)
    if edit.written:
        tell(f"Wrote {edit.path}. The old file is {edit.backup}." if edit.backup else f"Wrote {edit.path}.")
    elif result.text is None:
        tell("Dry run: nothing was written." if arguments["dry_run"] else f"{edit.path} needs no change.")
    if result.steps:
        tell("\n  ".join(["The job uses it only once you change these lines:", *result.steps]))
    if result.launch:
        tell("\n".join(["For the whole gain, run this to launch the job:", *result.launch]))
    more = {"findings": result.findings, "exports": result.exports, "steps": result.steps, "text": result.text}
    output.document({"aio": result.aio, **vars(edit), **more, "requires_run": result.requires_run})
