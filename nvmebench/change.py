"""How a job is to differ from what the user has."""

from dataclasses import dataclass, field
from typing import Any

# A config's new values by dotted key, such as `aio.block_size`. None removes the key.
Changes = dict[str, Any]


@dataclass(frozen=True)
class Change:
    changes: Changes = field(default_factory=dict)
    # What is added to the job's environment.
    env: dict[str, str] = field(default_factory=dict)
    # The CPUs to bind the job to, as `taskset --cpu-list` takes them.
    cpus: str | None = None
