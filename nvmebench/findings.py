"""What a check saw and what to do about it: the same for configs, machines and runs."""

from collections.abc import Iterable
from dataclasses import InitVar, dataclass, field
from typing import TYPE_CHECKING, Literal

from nvmebench.change import Change

Severity = Literal["ok", "note", "warning", "error"]


@dataclass(frozen=True)
class Finding:
    severity: Severity
    key: str
    seen: str
    fix: str = ""
    # Names the kind of finding, and stays the same from release to release. The oldest stored runs have none,
    # so it does not count in comparisons: a finding of theirs equals the same one made now.
    code: str = field(default="", compare=False)
    # What mends it, where that leaves no room for doubt. As an InitVar it is no field, so it is never stored, printed
    # or compared. mypy knows no InitVar that can be read afterwards.
    if TYPE_CHECKING:
        repair: Change | None = None
    else:
        repair: InitVar[Change | None] = None

        def __post_init__(self, repair: Change | None) -> None:
            if repair is not None:
                object.__setattr__(self, "repair", repair)

    def __str__(self) -> str:
        return f"{self.seen} {self.fix}".strip()

    def as_line(self) -> str:
        """For a checklist. A warning or an error ends with its code."""
        code = f" [{self.code}]" if self.code and self.severity in ("warning", "error") else ""
        return f"{self.severity:<8}{self.key}: {self}{code}"


def errors_in(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity == "error"]
