"""What a check saw and what to do about it: the same for configs, machines and runs."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Severity = Literal["ok", "note", "warning", "error"]


@dataclass(frozen=True)
class Finding:
    severity: Severity
    key: str
    seen: str
    fix: str = ""

    def __str__(self) -> str:
        return f"{self.seen} {self.fix}".strip()


def errors_in(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity == "error"]
