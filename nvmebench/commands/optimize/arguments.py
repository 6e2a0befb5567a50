"""What a user can ask of `optimize`, validated."""

from dataclasses import dataclass
from pathlib import Path

from nvmebench.arguments import argument, optional, parse_flag, parse_name, parse_path
from nvmebench.commands.profile.planning import parse_command
from nvmebench.errors import InputError
from nvmebench.jobs.guard import GuardOptions, guard_options
from nvmebench.jobs.named_files import config_file
from nvmebench.runs.options import RunOptions, run_options
from nvmebench.shell import flags_given
from nvmebench.units import parse_count, parse_size, short_size
from nvmebench.zero.models.model import JobFlags, flag_words, job_flags
from nvmebench.zero.paths import parse_nvme_path

DEFAULT_STEPS = 3


@dataclass(frozen=True, kw_only=True)
class Asked:
    """None means not given."""

    config: Path | None
    command: list[str] | None
    model: str | None
    flags: JobFlags
    ram_bytes: int | None
    gpu_bytes: int | None
    best: Path | None
    nvme_path: str | None
    keep_layout: bool
    allow_pipelining: bool
    stock: bool
    steps: int
    guard: GuardOptions
    run: RunOptions

    def __post_init__(self) -> None:
        if not self.run.resume and not self.command and not (self.config and self.model):
            raise InputError(
                "There is no job to tune. Give your launch line, as in `nvmebench optimize -- deepspeed train.py`, "
                "or a config and its model, as in `nvmebench optimize ds_config.json --model DIR`."
            )
        if self.model and not self.config:
            raise InputError("--model needs the config beside it: `nvmebench optimize CONFIG --model M`.")
        if flag_words(self.flags) and not self.model:
            words = " ".join(flag_words(self.flags))
            raise InputError(
                f"{words} describes the job of --model, and a launch line shows that itself. Leave it out."
            )

    @property
    def words(self) -> list[str]:
        """As they are typed, up to the launch line."""
        run = self.run
        sizes = {"--ram": self.ram_bytes, "--gpu-memory": self.gpu_bytes, "--write-budget": run.write_budget_bytes}
        values = {
            "--model": self.model,
            "--ranks": run.ranks,
            **{flag: size and short_size(size) for flag, size in sizes.items()},
            "--time-budget": run.time_budget_seconds and f"{run.time_budget_seconds:g}",
            "--best": self.best,
            "--nvme-path": self.nvme_path,
            "--steps": self.steps,
        }
        switches = {"--keep-layout": self.keep_layout, "--allow-pipelining": self.allow_pipelining}
        switches["--stock"] = self.stock
        return [
            *([str(self.config)] if self.config else []),
            *flags_given(values),
            *flag_words(self.flags),
            *(flag for flag, is_on in switches.items() if is_on),
        ]

    def config_file(self) -> str | None:
        """CONFIG, or else the file in the launch line that holds a config or leads to one."""
        return str(self.config) if self.config else config_file(self.command or ())


def parse_asked(
    config: object,
    command: object,
    *,
    model: object,
    inference: object,
    gradient_checkpointing: object,
    lora: object,
    dtype: object,
    ram: object,
    gpu_memory: object,
    best: object,
    nvme_path: object,
    keep_layout: object,
    allow_pipelining: object,
    stock: object,
    steps: object,
    timeout: object,
    unguarded: object,
    **of_run: object,
) -> Asked:
    return Asked(
        config=optional("CONFIG", config, parse_path),
        command=optional("COMMAND", command, parse_command),
        model=optional("--model", model, parse_name),
        flags=job_flags(inference=inference, gradient_checkpointing=gradient_checkpointing, lora=lora, dtype=dtype),
        ram_bytes=optional("--ram", ram, parse_size),
        gpu_bytes=optional("--gpu-memory", gpu_memory, parse_size),
        best=optional("--best", best, parse_path),
        nvme_path=optional("--nvme-path", nvme_path, parse_nvme_path),
        keep_layout=argument("--keep-layout", keep_layout, parse_flag),
        allow_pipelining=argument("--allow-pipelining", allow_pipelining, parse_flag),
        stock=argument("--stock", stock, parse_flag),
        steps=argument("--steps", steps, parse_count),
        guard=guard_options(timeout, unguarded),
        run=run_options(**of_run),
    )
