"""All commands: each passes its options to its function, and prints the result.

A command imports its steps only when it runs, so that --help answers at once.
"""

import sys
from typing import TYPE_CHECKING, Any

import click

from nvmebench import __version__
from nvmebench.cli.output import Output
from nvmebench.cli.parsing import command_of
from nvmebench.commands import options as of
from nvmebench.findings import errors_in
from nvmebench.stored import to_document

if TYPE_CHECKING:
    from nvmebench.runs.active import RunResult

_COLOURS = {"improved": "green", "leaner": "green", "passed": "green", "slower": "red", "failed": "red"}
# recheck keeps exit code 1 for `slower` alone, so that a health check can act on it.
_NOT_MEASURED = 3


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="nvmebench")
def cli() -> None:
    """Benchmark and tune DeepSpeed's DeepNVMe I/O.

    \b
      nvmebench optimize -- deepspeed train.py --deepspeed ds_config.json
      nvmebench sweep /mnt/nvme
      nvmebench apply best.json ds_config.json
      nvmebench run --best best.json -- deepspeed train.py --deepspeed ds_config.json
    """


def show_run(output: Output, result: "RunResult[Any, Any] | None") -> int:
    """Print the result of any command that makes a run, and return its exit code."""
    if result is None or result.conclusion is None:
        return 0
    best, report = result.conclusion.best, result.conclusion.report()
    output.warn_all(best.findings)
    output.result()
    output.result(report.headline, _COLOURS.get(report.tone))
    for line in report.remarks:
        output.result(line)
    if (table := report.table).rows:
        output.result()
        output.table([table.header, *table.rows])
        output.result(table.caption)
    output.result()
    for finding in errors_in(best.findings):  # Whoever keeps only standard output must see these too.
        output.result(str(finding), "red")
    if result.report_path:
        output.result(f"Report: {result.report_path}")
    if next_step := report.next_step(result.best_path):
        output.result(f"\n{next_step}")
    places = {"run": result.folder, "best_path": result.best_path, "report": result.report_path}
    output.document({**to_document(best), **places, **report.json_fields})
    if result.problem:
        output.say(f"Error: {result.problem}", "red")
    return 1 if result.problem or errors_in(best.findings) else 0


@command_of(cli, "sweep", of.SweepOptions)
def _sweep(options: of.SweepOptions, output: Output) -> int:
    """Measure a drive and pick its aio settings."""
    from nvmebench.commands.sweep.command import sweep
    from nvmebench.commands.sweep.forecast import forecast

    output.says_result = options.dry_run
    result = sweep(options, output)
    if result and options.dry_run:
        output.document({**to_document(result.plan), "forecast": forecast(result.plan)})
    return show_run(output, result)


@command_of(cli, "optimize", of.OptimizeOptions)
def _optimize(options: of.OptimizeOptions, output: Output) -> int:
    """Make a job faster, or make it fit, by its config.

    COMMAND is your launch line, unchanged. It is run for a few steps with each candidate, swaps into a scratch folder,
    and whatever else it writes is discarded. Without a script, give CONFIG and --model.
    """
    from nvmebench.commands.optimize.command import optimize

    output.says_result = options.dry_run
    result = optimize(options, output)
    if options.dry_run:
        output.document(to_document(result.plan))
    return show_run(output, result)


@command_of(cli, "apply", of.ApplyOptions)
def _apply(options: of.ApplyOptions, output: Output) -> None:
    """Write the settings into a DeepSpeed config.

    BEST is a best.json, a run folder, a file with {"aio": {...}}, or what ds_nvme_tune printed. CONFIG is JSON or
    YAML, a Python or shell script, or a launcher's file. Where it has several configs, give FILE:NAME or FILE:LINE.
    Either may be - for standard input.
    """
    from nvmebench.commands.apply.command import apply

    result = apply(options, output)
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
        tell("Dry run: nothing was written." if options.dry_run else f"{edit.path} needs no change.")
    if result.gain:
        tell(result.gain)
    if result.steps:
        tell("\n  ".join(["The job uses it only once you change these lines:", *result.steps]))
    if result.launch and result.launch != [result.next_command]:
        tell("\n".join(["For the whole gain, run this to launch the job:", *result.launch]))
    if result.next_command and not options.dry_run:
        tell(f"Next, with your launch line as COMMAND:\n{result.next_command}")
    more = {"findings": result.findings, "exports": result.exports, "steps": result.steps, "text": result.text}
    output.document({"aio": result.aio, **vars(edit), **more, "requires_run": result.requires_run})


@command_of(cli, "init", of.InitOptions)
def _init(options: of.InitOptions, output: Output) -> int:
    """Write a config that fits a model and this machine.

    It offloads no further than it must, and explains each choice. Nothing is trained or measured.
    """
    from nvmebench.commands.init import init

    result = init(options, output)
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


@command_of(cli, "check", of.CheckOptions)
def _check(options: of.CheckOptions, output: Output) -> int:
    """Say whether a config will run here, and what it will cost.

    CONFIG is JSON or YAML, a Python or shell script, a launcher's file, or - for standard input. Where a file has
    several configs, give FILE:NAME or FILE:LINE.
    """
    from nvmebench.commands.check import check

    result = check(options, output)
    if result.edit:
        output.diff(result.edit.diff)
        for finding in result.fixed:
            output.result(f"{'fixed':<8}{finding.key}: {finding}", "green")
        output.result(f"Wrote {result.edit.path}. The old file is {result.edit.backup}.\n")
    output.checklist(result.findings)
    output.result(f"\n{result.details()}")
    colour = "red" if not result.passed else "green" if result.verdict == "runs" else "yellow"
    output.result(f"\n{result.conclusion()}", colour)
    output.document({"will_run": result.will_run, "verdict": result.verdict, "passed": result.passed, **vars(result)})
    return 0 if result.passed else 1


@command_of(cli, "run", of.TrainOptions)
def _run(options: of.TrainOptions, output: Output) -> None:
    """Train, with a faster optimizer step and repaired NVMe checkpoints.

    COMMAND is your launch line, unchanged. It takes the place of this process, so its output, input, signals and exit
    code are its own. The job gets the same weights as under DeepSpeed alone, saves ordinary ZeRO-3 checkpoints, and
    resumes from them exactly.
    """
    from nvmebench.commands.run import become_job

    become_job(options.command, options.best, options.ram)


@command_of(cli, "profile", of.ProfileOptions)
def _profile(options: of.ProfileOptions, output: Output) -> int:
    """Run your own job for a few steps, and see where a step goes.

    COMMAND is your launch line, unchanged. The job swaps into a scratch folder, and whatever else it writes is
    discarded. Other commands take the run as --model.
    """
    from nvmebench.commands.profile.command import profile

    result = profile(options, output)
    if result is None:
        output.document({"run": None})
    return show_run(output, result)


@command_of(cli, "verify", of.VerifyOptions)
def _verify(options: of.VerifyOptions, output: Output) -> int:
    """Time real ZeRO-Infinity steps with two configs, or test a config's checkpoints.

    The steps are those of a small synthetic job, or with COMMAND those of your own launch line.
    """
    from nvmebench.commands.verify.command import verify

    return show_run(output, verify(options, output))


@command_of(cli, "recheck", of.RecheckOptions, failure_code=_NOT_MEASURED)
def _recheck(options: of.RecheckOptions, output: Output) -> int:
    """Say whether a drive has become slower since a stored run.

    RUN is a run of sweep, tune or recheck, and DIR defaults to where it measured. Exits with 1 only if the drive is
    slower, and with 3 if it could not be measured.
    """
    from nvmebench.commands.recheck.command import recheck

    result = recheck(options, output)
    failed = show_run(output, result)
    return 1 if result and result.best and result.best.verdict == "slower" else _NOT_MEASURED if failed else 0


@command_of(cli, "report", of.ReportOptions)
def _report(options: of.ReportOptions, output: Output) -> None:
    """Plot one run, or compare several.

    RUN is a run folder or its best.json.
    """
    from nvmebench.commands.report import report

    result = report(options, output)
    output.warn_all(result.findings)
    output.result("\n".join([result.headline, *map(str, result.files)]))
    output.document(result)


@command_of(cli, "tune", of.TuneOptions)
def _tune(options: of.TuneOptions, output: Output) -> int:
    """Run ds_nvme_tune, then confirm its leaders."""
    from nvmebench.commands.tune.command import run_tune

    return show_run(output, run_tune(options, output))


@command_of(cli, "import", of.ImportOptions)
def _import(options: of.ImportOptions, output: Output) -> int:
    """Turn existing logs of ds_nvme_tune or ds_io into a run."""
    from nvmebench.commands.tune.command import import_

    return show_run(output, import_(options, output))


@command_of(cli, "doctor", of.DoctorOptions)
def _doctor(options: of.DoctorOptions, output: Output) -> int:
    """Say whether this machine and drive can do DeepNVMe."""
    from nvmebench.commands.doctor import doctor

    findings = doctor(options, output)
    output.checklist(findings)
    output.document({"ok": not errors_in(findings), "findings": findings})
    return 1 if errors_in(findings) else 0


@command_of(cli, "checkpoint", of.CheckpointOptions)
def _checkpoint(options: of.CheckpointOptions, output: Output) -> int:
    """Time checkpoint saves and loads for DDP and FSDP2."""
    from nvmebench.commands.checkpoint.command import checkpoint

    return show_run(output, checkpoint(options, output))
