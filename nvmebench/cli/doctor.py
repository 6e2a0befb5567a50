"""nvmebench doctor"""

import click

from nvmebench.cli.common import PATH, nvmebench_command
from nvmebench.cli.output import Output
from nvmebench.findings import errors_in


@nvmebench_command("doctor")
@click.argument("directory", metavar="[DIR]", required=False, type=PATH)
def command(output: Output, directory: str | None) -> int:
    """Say whether this machine and drive can do DeepNVMe."""
    from nvmebench.commands.doctor import diagnose

    findings = diagnose(directory, output)
    output.checklist(findings)
    output.document({"ok": not errors_in(findings), "findings": findings})
    return 1 if errors_in(findings) else 0
