"""What best.json holds for a run that tuned a whole job, and reading a best.json of either kind."""

from dataclasses import dataclass, field
from typing import Any

from nvmebench.change import Change
from nvmebench.drive.best import Best
from nvmebench.runs.migrations import upgrade_best
from nvmebench.stored import from_document


@dataclass(frozen=True, kw_only=True)
class KeptLayout(Change):
    """The best with which an existing checkpoint still loads. It was launched, but not confirmed."""

    estimated_ratio: float
    step_seconds: float
    peak_ram_bytes: int


@dataclass(frozen=True, kw_only=True)
class JobBest(Best):
    """The result of a run that tuned a whole job. `aio` is what the job has once `changes` are made."""

    changes: dict[str, Any]
    cpus: str | None = None
    step_seconds: float | None = None
    peak_ram_bytes: int | None = None
    # The ZeRO stage of the measured job's own config. `changes` may give it another.
    stage: int = 3
    # A job that does not train has no checkpoint to resume.
    trains: bool = True
    # Whether some of its parameters do not train. Where that was not stored, some may be frozen.
    has_frozen: bool = True
    # Whether it was tuned for DeepSpeed alone, and whether the config with `changes` needs `nvmebench run`.
    stock: bool = False
    requires_run: bool = False
    # The measured job's own values for the keys that are tuned, by dotted key. None where it had none.
    own_values: dict[str, Any] = field(default_factory=dict)
    # Only where `changes` alter the layout of checkpoints.
    keeping_layout: KeptLayout | None = None

    @property
    def tuning(self) -> Change:
        return Change(self.changes, self.env, self.cpus)


def read_best(document: dict[str, Any], where: str) -> Best:
    return from_document(JobBest if "changes" in document else Best, document, where, upgrade_best)
