"""The fields of best.json that every kind of run has."""

from dataclasses import dataclass
from typing import Literal, TypeVar

from nvmebench.findings import Finding
from nvmebench.host.health import Health
from nvmebench.search.stats import Gain

Interval = tuple[float, float]
Verdict = Literal[
    "improved",
    "leaner",
    "no-gain",
    "slower",
    "unconfirmed",
    "passed",
    "failed",
    "measured",
    "same",
    "faster",
    "inconclusive",
]


@dataclass(frozen=True, kw_only=True)
class Result:
    """A command adds its own fields in a subclass."""

    kind: str = "sweep"
    verdict: Verdict
    # The chosen candidate.
    key: str | None = None
    gain: Gain | None = None
    pairs: int = 0
    # Candidates with which data came back wrong.
    disqualified: tuple[str, ...] = ()
    # Where rank 0 measured.
    nvme_path: str | None = None
    host: str | None = None
    fs_id: str | None = None
    health: tuple[Health, ...] = ()
    ranks: int = 1
    hosts: int = 1
    written_bytes: int = 0
    measuring_seconds: float = 0.0
    findings: tuple[Finding, ...] = ()


R = TypeVar("R", bound=Result)
