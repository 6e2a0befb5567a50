"""The options of every command. They are kept apart from the commands' steps, so that --help need not import those."""

from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, model_validator

from nvmebench.arguments import one_of, parse_command, parse_input, parse_name, parse_path, parse_paths, parse_words
from nvmebench.commands.parsers import (
    REPORT_FORMATS,
    or_dict,
    parse_axis,
    parse_capacity,
    parse_directory,
    parse_file_to_edit,
    parse_formats,
    parse_pairs,
    parse_parameters,
    parse_speeds,
    parse_workers,
)
from nvmebench.errors import InputError
from nvmebench.files import STDIN
from nvmebench.flags import (
    LAUNCH_LINE,
    BudgetedOptions,
    Flag,
    Options,
    ResumableOptions,
    RunOptions,
    duration_flag,
    size_flag,
    switch,
)
from nvmebench.knobs import AXES
from nvmebench.units import MIB, format_size, parse_count, parse_percent, parse_switch, short_size
from nvmebench.workload import OPS, WORKLOAD_NAMES
from nvmebench.zero.models.model import Dtype, JobFlags, flag_words, job_flags, parse_dtype, parse_lora_rank
from nvmebench.zero.paths import parse_nvme_path

MIN_CHECKPOINT_BYTES = MIB


def _axis(name: str) -> Flag:
    knob = AXES[name]
    return Flag(
        partial(parse_axis, name),
        f"Values to try: {knob.example}",
        "LIST",
        spell=lambda values: ",".join(map(knob.spell, values)),
        role="stored",
    )


def _choice(help: str, *names: str) -> Flag:
    return Flag(one_of(*names), help, f"[{'|'.join(names)}]")


def _count(help: str) -> Flag:
    return Flag(parse_count, help, "N")


def _file(help: str, metavar: str = "FILE", **more: Any) -> Flag:
    """A resumed run judges a file by what it holds, since it may be given from another directory."""
    return Flag(parse_path, help, metavar, **{"role": "stored", **more})


_COMMAND = Flag(parse_command, name=LAUNCH_LINE, metavar="-- COMMAND...", many=True, role="stored")
_DIRECTORIES = Flag(parse_paths, name="DIR", metavar="DIR...", many=True, role="stored")
_STOCK = switch("The config is for DeepSpeed alone, which spoils NVMe checkpoints, and not for `run`.")
_DRY_RUN = switch("Print the plan and stop.", role="momentary")
_RANKS = _count("Ranks on this machine. [default: visible GPUs, else 1]")


class JobOptions(Options):
    """What a config does not say about its job."""

    model: Annotated[
        str | None,
        Flag(
            parse_name,
            "Hugging Face folder, config.json or name, safetensors files, a profile's run, or a size such as 7B.",
            "M",
            role="stored",
        ),
    ] = None
    inference: Annotated[bool, switch("The job runs forward passes only, with no optimizer.")] = False
    gradient_checkpointing: Annotated[bool, switch("The job repeats each layer in the backward pass.")] = False
    lora: Annotated[int | None, Flag(parse_lora_rank, "The job trains only LoRA adapters of this rank.", "RANK")] = None
    dtype: Annotated[
        Dtype | None, Flag(parse_dtype, "The parameters' precision. [default: the config's]", "[bf16|fp16|fp32]")
    ] = None

    @property
    def job_flags(self) -> JobFlags:
        return job_flags(
            inference=self.inference,
            gradient_checkpointing=self.gradient_checkpointing,
            lora=self.lora,
            dtype=self.dtype,
        )


class LaunchOptions(Options):
    """Those of the commands that launch a job for a few steps."""

    timeout: Annotated[
        float | None,
        duration_flag(
            "Longest wait for DeepSpeed to start, or for a step. [default: as long as the job moves data]",
            role="momentary",
        ),
    ] = None
    unguarded: Annotated[
        bool,
        switch(
            "Where the kernel cannot guard your files, let the job run programs other than Python, which may write.",
            role="momentary",
        ),
    ] = False


class Definition(Options):
    """The options of a sweep that a preset or a --spec file can also give."""

    block_size: Annotated[tuple[int, ...] | None, _axis("block_size")] = None
    queue_depth: Annotated[tuple[int, ...] | None, _axis("queue_depth")] = None
    parallelism: Annotated[tuple[int, ...] | None, _axis("parallelism")] = None
    single_submit: Annotated[tuple[bool, ...] | None, _axis("single_submit")] = None
    overlap_events: Annotated[tuple[bool, ...] | None, _axis("overlap_events")] = None
    io_size: Annotated[
        int | None, size_flag("Bytes that each rank moves in one pass. [default: fitted to the drive]")
    ] = None
    strategy: Annotated[Literal["race", "grid"] | None, _choice("[default: race]", "race", "grid")] = None
    workload: Annotated[str | None, _choice("[default: the config's, else stream]", *WORKLOAD_NAMES)] = None
    time_budget: Annotated[float | None, BudgetedOptions.flags()["time_budget"]] = None
    write_budget: Annotated[
        int | None, size_flag("Hard limit on bytes written. [default: 24G, more for a large job]", role="stored")
    ] = None
    sustain: Annotated[bool | None, Flag(parse_switch, None)] = None


class SweepOptions(Definition, JobOptions, BudgetedOptions):
    """The flags of `nvmebench sweep`. Sizes are in bytes and times in seconds, or text as the flags take it."""

    model_config = ConfigDict(defer_build=False)  # This gives the public class its signature.

    directories: Annotated[tuple[Path, ...], _DIRECTORIES] = ()
    preset: Annotated[str | None, Flag(parse_name, "quick, default, thorough or gds.", "NAME", role="stored")] = None
    spec: Annotated[Path | None, _file("A sweep definition, or ds_nvme_tune's --sweep_config JSON.")] = None
    config: Annotated[Path | None, _file("Take the baseline and the workload from this DeepSpeed config.")] = None
    ranks: Annotated[int | None, _RANKS] = None
    engine: Annotated[Literal["aio", "gds"] | None, _choice("[default: aio]", "aio", "gds")] = None
    device: Annotated[
        Literal["cpu", "cuda"] | None, _choice("Where the tensors live. [default: cpu; cuda for gds]", "cpu", "cuda")
    ] = None
    huge_pages: Annotated[
        bool, switch("Skip the trial of transparent huge pages.", name="--no-huge-pages", role="stored")
    ] = True
    dry_run: Annotated[bool, _DRY_RUN] = False

    def __init__(self, **values: Any) -> None:
        """Type checkers would otherwise refuse text in place of a size or a path."""
        super().__init__(**values)

    @model_validator(mode="after")
    def _check(self) -> "SweepOptions":
        if self.model and not self.config:
            raise InputError("--model needs --config: the job's sizes depend on both.")
        if (words := flag_words(self.job_flags)) and not (self.config or self.resume):
            raise InputError(f"{words[0]} needs --config: without one, the sweep measures no particular job.")
        if self.engine == "gds" and self.device == "cpu":
            raise InputError("--engine gds moves GPU tensors. Leave out --device cpu.")
        return self


class TuneOptions(ResumableOptions):
    """The flags of `nvmebench tune`. Those of ds_nvme_tune keep its spelling."""

    model_config = ConfigDict(defer_build=False)  # This gives the public class its signature.

    directories: Annotated[tuple[Path, ...], _DIRECTORIES] = ()
    nvme_dir: Annotated[
        tuple[Path, ...], Flag(parse_paths, "The same as giving DIR.", "DIR", "--nvme_dir", many=True, role="momentary")
    ] = ()
    sweep_config: Annotated[Path | None, _file("The grid. [default: its 64 settings]", name="--sweep_config")] = None
    io_size: Annotated[int, size_flag("Bytes that each measurement moves.", name="--io_size")] = 400 * MIB
    loops: Annotated[int, _count("How often each measurement is repeated.")] = 1
    gpu: Annotated[bool, switch("Move GPU tensors.")] = False
    gds: Annotated[bool, switch("Use GPUDirect Storage; needs --gpu.")] = False
    no_read: Annotated[bool, switch("Measure writes only.", name="--no_read")] = False
    no_write: Annotated[bool, switch("Measure reads only.", name="--no_write")] = False
    timeout_seconds: Annotated[float, duration_flag("For each measurement.", name="--timeout", role="momentary")] = 600

    def __init__(self, directories: object = (), **values: Any) -> None:
        values["directories"] = directories
        super().__init__(**values)

    @model_validator(mode="after")
    def _check(self) -> "TuneOptions":
        if self.gds and not self.gpu:
            raise InputError("--gds needs --gpu; without it ds_nvme_tune fails and still exits 0.")
        if not self.ops:
            raise InputError("There is nothing to measure. Give at most one of --no_read and --no_write.")
        return self

    @property
    def ops(self) -> list[str]:
        return [op for op in OPS if not getattr(self, f"no_{op}")]


class ImportOptions(RunOptions):
    log_dir: Annotated[Path, Flag(parse_path, name="LOG_DIR")]


class RecheckOptions(RunOptions):
    run: Annotated[Path, Flag(parse_path, name="RUN")]
    directories: Annotated[tuple[Path, ...], Flag(parse_paths, name="DIR", metavar="[DIR...]", many=True)] = ()
    tolerance: Annotated[float, Flag(parse_percent, "The loss that still passes.", "PERCENT", spell="{:g}".format)] = 15
    allow_busy: Annotated[
        bool, switch("Measure even if the drive is in use. A loss is then inconclusive.", role="momentary")
    ] = False


class CheckpointOptions(BudgetedOptions):
    directory: Annotated[Path | None, Flag(parse_path, name="DIR", role="stored")] = None
    ranks: Annotated[int | None, _RANKS] = None
    size_bytes: Annotated[int, size_flag("Bytes of model and optimizer state.", name="--size")] = 256 * MIB
    best: Annotated[Path | None, _file("Tuned aio settings, for the drive's ceiling.")] = None

    @model_validator(mode="after")
    def _check(self) -> "CheckpointOptions":
        if self.size_bytes < MIN_CHECKPOINT_BYTES:
            raise InputError(
                f"--size must be at least {format_size(MIN_CHECKPOINT_BYTES)}; got {self.size_bytes} bytes."
            )
        return self


class ProfileOptions(LaunchOptions, RunOptions):
    command: Annotated[tuple[str, ...], _COMMAND]
    steps: Annotated[int, _count("Steps to time, after three to warm up.")] = 5


class OptimizeOptions(JobOptions, LaunchOptions, BudgetedOptions):
    config: Annotated[Path | None, _file("", "[CONFIG] [-- COMMAND...]", name="CONFIG")] = None
    command: Annotated[tuple[str, ...] | None, _COMMAND] = None
    ranks: Annotated[int | None, _count("Ranks on this machine, for --model. [default: visible GPUs, else 1]")] = None
    ram: Annotated[int | None, size_flag("The most RAM for all ranks. [default: what is free, less a margin]")] = None
    gpu_memory: Annotated[int | None, size_flag("The most memory on each GPU. [default: what the job takes now]")] = (
        None
    )
    best: Annotated[Path | None, _file("Start from these aio values. [default: a short sweep]", role="fixed")] = None
    nvme_path: Annotated[
        str | None, Flag(parse_directory, "Where to swap, if the config swaps nothing yet.", "DIR")
    ] = None
    keep_layout: Annotated[bool, switch("Try only what keeps existing checkpoints loadable.")] = False
    allow_pipelining: Annotated[bool, switch("Try pipelining, which spoils exported weights without `run`.")] = False
    stock: Annotated[bool, _STOCK] = False
    steps: Annotated[int, _count("Steps to time in a launch, after three to warm up.")] = 3
    dry_run: Annotated[bool, _DRY_RUN] = False

    @model_validator(mode="after")
    def _check(self) -> "OptimizeOptions":
        if not self.resume and not self.command and not (self.config and self.model):
            raise InputError(
                "There is no job to tune. Give your launch line, as in `nvmebench optimize -- deepspeed train.py`, "
                "or a config and its model, as in `nvmebench optimize ds_config.json --model DIR`."
            )
        if self.model and not self.config:
            raise InputError("--model needs the config beside it: `nvmebench optimize CONFIG --model M`.")
        if (words := " ".join(flag_words(self.job_flags))) and not self.model:
            raise InputError(
                f"{words} describes the job of --model, and a launch line shows that itself. Leave it out."
            )
        return self


class VerifyOptions(JobOptions, LaunchOptions, BudgetedOptions):
    config: Annotated[Path | None, _file("", "CONFIG [-- COMMAND...]", name="CONFIG")] = None
    command: Annotated[tuple[str, ...] | None, _COMMAND] = None
    against: Annotated[Path | None, _file("[default: CONFIG with DeepSpeed's aio defaults]", "OLD_CONFIG")] = None
    checkpoint: Annotated[bool, switch("Test resuming and exporting a checkpoint, instead of timing steps.")] = False
    best: Annotated[Path | None, _file("Give this result's env to CONFIG's side.")] = None
    ranks: Annotated[int | None, _count("Ranks on this machine. [default: a profile's, else 1]")] = None
    steps: Annotated[int, _count("Timed steps in each process, or steps to a checkpoint.")] = 3
    pairs: Annotated[int, Flag(parse_pairs, "Pairs of processes.", "N")] = 5
    parameters: Annotated[
        int | None,
        Flag(
            parse_parameters,
            "Parameters in the synthetic model. [default: 32M a rank; 256M on a GPU; few with --checkpoint]",
            "SIZE",
            "--size",
            short_size,
        ),
    ] = None

    def _refuse(self, names: Iterable[str], message: str) -> None:
        if given := [self.flags()[name].name for name in names if name in self.given()]:
            raise InputError(message.format(given[0]))

    @model_validator(mode="after")
    def _check(self) -> "VerifyOptions":
        of_synthetic_job = [*JobOptions.flags(), "parameters"]
        if self.checkpoint:
            self._refuse(
                ["command"], "--checkpoint tests a synthetic job, since yours may not save or resume. Leave out {}."
            )
            self._refuse(["against", "pairs"], "--checkpoint tests one config, and times nothing. Leave out {}.")
        if self.command:
            self._refuse(of_synthetic_job, "{} shapes the synthetic job, and COMMAND brings its own. Leave it out.")
        elif not self.resume:
            self._refuse(["unguarded"], "{} is for your own launch line, and none was given after `--`. Leave it out.")
        if not self.config and (not self.resume or {*of_synthetic_job, "against", "best"} & set(self.given())):
            raise InputError("No CONFIG was given. Give the DeepSpeed config to verify, or only --resume RUN.")
        return self


class ReportOptions(Options):
    runs: Annotated[tuple[Path, ...], Flag(parse_paths, name="RUN", metavar="RUN...", many=True)]
    out: Annotated[Path | None, _file("[default: the run's folder; nvmebench-comparison for several]", "DIR")] = None
    formats: Annotated[
        tuple[str, ...], Flag(parse_formats, "Files to write.", ",".join(REPORT_FORMATS), "--format", ",".join)
    ] = ("html",)


class DoctorOptions(Options):
    directory: Annotated[Path | None, Flag(parse_path, name="DIR", metavar="[DIR]")] = None


class TrainOptions(Options):
    """Those of `nvmebench run`."""

    command: Annotated[tuple[str, ...], _COMMAND]
    best: Annotated[Path | None, _file("Give the job this result's environment, CPUs and RAM.")] = None
    ram: Annotated[
        int | None,
        size_flag("Keep optimizer states in RAM, up to this peak for a node. [default: no more than DeepSpeed alone]"),
    ] = None


class PlanningOptions(JobOptions):
    """Those of the commands that estimate a job, on this machine or on one that they describe."""

    ranks: Annotated[int | None, _RANKS] = None
    nodes: Annotated[int, _count("Nodes like this one in the job.")] = 1
    tokens: Annotated[
        int | None, _count("Tokens in one rank's micro-batch. [default: a profile's; on a GPU, 2048 a sequence]")
    ] = None
    loader_workers: Annotated[int, Flag(parse_workers, "The processes that each rank's data loader forks.", "N")] = 0
    gpu_memory: Annotated[
        int | None, Flag(parse_capacity, "The memory of each GPU. [default: that of the visible GPUs]", "SIZE")
    ] = None
    drive_speed: Annotated[
        tuple[int, int] | None,
        Flag(parse_speeds, "What a node's drive sustains in a second, such as 6G,2500M.", "READ[,WRITE]"),
    ] = None
    drive_size: Annotated[
        int | None, Flag(parse_capacity, "The free space on the drive of another machine's node.", "SIZE")
    ] = None

    @property
    def describes_hardware(self) -> bool:
        return bool(self.gpu_memory or self.drive_speed or self.drive_size)


class InitOptions(PlanningOptions):
    nvme_path: Annotated[
        str | None, Flag(parse_nvme_path, "Where to swap, if the job needs NVMe. [default: --best's]", "DIR")
    ] = None
    ram: Annotated[int | None, size_flag("The RAM that the job may take on a node. [default: what is available]")] = (
        None
    )
    best: Annotated[Path | None, Flag(parse_input, "A sweep's result, for the aio values.", "FILE")] = None
    plain: Annotated[bool, switch('For a bare deepspeed.initialize: no "auto" values.')] = False
    stock: Annotated[bool, _STOCK] = False
    fresh: Annotated[bool, switch("No checkpoint of the config that --output replaces has to be resumed.")] = False
    output: Annotated[Path | None, _file("Write here. [default: standard output]")] = None


class CheckOptions(PlanningOptions):
    config: Annotated[Path | Mapping[str, Any], Flag(or_dict(parse_input), name="CONFIG")]
    training: Annotated[bool, switch("The job trains, although the config does not show it.")] = False
    ram: Annotated[int | None, size_flag("The RAM of a node. [default: this machine's]")] = None
    best: Annotated[Path | None, Flag(parse_input, "A sweep's result, for I/O time and wear.", "FILE")] = None
    fix: Annotated[bool, switch("Make the repairs that leave no room for doubt.")] = False
    fresh: Annotated[bool, switch("No existing checkpoint has to be resumed, so --fix may change more.")] = False
    stock: Annotated[bool, _STOCK] = False
    ignore: Annotated[
        tuple[str, ...], Flag(parse_words, "Leave out the findings with this code. May be repeated.", "CODE", many=True)
    ] = ()
    strict: Annotated[bool, switch("Exit with 1 on warnings too.")] = False

    @model_validator(mode="after")
    def _check(self) -> "CheckOptions":
        if self.stock and not self.fix:
            raise InputError("--stock says what kind of config --fix is to write. Add --fix, or leave --stock out.")
        if self.config is STDIN and self.best is STDIN:
            raise InputError("CONFIG and --best cannot both be standard input. Give one of them as a file.")
        return self


class WritingOptions(Options):
    """How a result is put into a config."""

    offload: Annotated[tuple[str, ...], Flag(parse_words, "Turn NVMe offload on for these.", "optimizer,param")] = ()
    nvme_path: Annotated[Path | None, _file("Set nvme_path, even where there is one.", "DIR")] = None
    keep_layout: Annotated[bool, switch("Keep swap threshold and parallelism even where a resume allows others.")] = (
        False
    )
    fresh: Annotated[bool, switch("No existing checkpoint has to be resumed.")] = False
    stock: Annotated[bool, _STOCK] = False
    force: Annotated[bool, switch("Write BEST's values whatever the risk.")] = False
    deepspeed_version: Annotated[
        str | None, Flag(parse_name, "The version that the job runs. [default: the one installed]", "V")
    ] = None

    @model_validator(mode="after")
    def _check(self) -> "WritingOptions":
        if self.fresh and self.keep_layout:
            raise InputError("--keep-layout is for resuming a checkpoint, and --fresh says there is none. Give one.")
        if self.force and self.keep_layout:
            raise InputError("--force writes BEST's values and --keep-layout may write others. Give one of them.")
        if unknown := set(self.offload) - {"optimizer", "param"}:
            raise InputError(f"--offload does not know {min(unknown)!r}. Give optimizer, param or optimizer,param.")
        return self


class ApplyOptions(WritingOptions):
    best: Annotated[Path, Flag(parse_input, name="BEST")]
    config: Annotated[Path, Flag(parse_file_to_edit, name="CONFIG")]
    dry_run: Annotated[bool, switch("Show the diff and write nothing.")] = False
    output: Annotated[Path | None, _file("Write here, or with - to standard output, and leave CONFIG alone.")] = None


class TunedConfigOptions(WritingOptions):
    """Those of the Python function `tuned_config`, which has no command."""

    config: Annotated[Path | Mapping[str, Any], Flag(or_dict(parse_path), name="CONFIG")]
    best: Annotated[Path | Mapping[str, Any], Flag(or_dict(parse_path), name="BEST")]
