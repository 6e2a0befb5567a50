"""What `check` concludes from its findings."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from nvmebench.commands.check.estimates import Estimates
from nvmebench.config.launchers.found import LAUNCHER
from nvmebench.config.saving import Edit
from nvmebench.findings import Finding, errors_in
from nvmebench.units import counted


@dataclass(frozen=True, repr=False)
class CheckResult:
    # None for a dict.
    path: Path | None
    ranks: int
    findings: list[Finding]
    not_checked: list[str]
    estimates: Estimates | None = None
    fixed: list[Finding] = field(default_factory=list)
    edit: Edit | None = None
    nodes: int = 1
    # With `fix`, the repaired copy of a dict.
    fixed_config: dict[str, Any] | None = None
    # Why a job without errors may still fail, as clauses.
    doubts: list[str] = field(default_factory=list)
    ignored: list[Finding] = field(default_factory=list)
    strict: bool = False
    # Whether the config, after any repairs, starts only under `nvmebench run`.
    requires_run: bool = False

    @property
    def will_run(self) -> bool:
        """Whether no error was found. `verdict` says whether that is enough to know."""
        return not errors_in(self.findings)

    @property
    def verdict(self) -> Literal["runs", "fails", "unknown"]:
        return "fails" if not self.will_run else "unknown" if self.doubts else "runs"

    @property
    def _warnings(self) -> int:
        return sum(finding.severity == "warning" for finding in self.findings)

    @property
    def passed(self) -> bool:
        """Whether the command exits with 0."""
        return self.will_run and not (self.strict and self._warnings)

    def conclusion(self) -> str:
        name = self.path or "this config"
        if any(finding.key == LAUNCHER for finding in errors_in(self.findings)):
            said = f"A job with {name} would not run as it is written."
        elif not self.will_run:
            is_guess = self.estimates and not self.estimates.exact_shapes
            said = f"A job with {name} would fail{', as far as guessed shapes can tell' if is_guess else ''}."
        elif self.doubts:
            said = f"No error was found, but whether a job with {name} runs is not known: {'; '.join(self.doubts)}."
        else:
            said = f"Nothing was found that would stop {name}."
        if self.ignored:
            said += f" Ignored: {', '.join(dict.fromkeys(finding.code for finding in self.ignored))}."
        if self.will_run and not self.passed:
            said += f" --strict fails it for {counted(self._warnings, 'warning')}."
        return said

    def details(self) -> str:
        """The estimates, and what was not checked."""
        lines = [self.estimates.table(self.ranks), ""] if self.estimates else []
        return "\n".join([*lines, "Not checked:", *(f"  {item}" for item in self.not_checked)])

    def __repr__(self) -> str:
        """What the command prints, since a notebook shows this."""
        lines = [f"{'fixed':<8}{finding.key}: {finding}" for finding in self.fixed]
        lines += [finding.as_line() for finding in self.findings]
        return "\n\n".join(filter(None, ["\n".join(lines), self.details(), self.conclusion()]))
