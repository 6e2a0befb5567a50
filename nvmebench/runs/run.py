"""A run as it is stored, and the conclusion that follows from its plan and its samples alone."""

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic

from nvmebench.findings import Finding
from nvmebench.host.ranks import RankInfo
from nvmebench.runs.best import R, Result, Verdict
from nvmebench.runs.plan import P
from nvmebench.search.budget import UNLIMITED, Budget, CostModel
from nvmebench.search.candidates import Candidate, CandidateSet
from nvmebench.search.comparison import Comparison, read_comparison
from nvmebench.search.ranking import Ranking, rank
from nvmebench.search.samples import Sample, disqualified_keys
from nvmebench.search.session import failure_finding

if TYPE_CHECKING:
    from nvmebench.runs.report import Report


@dataclass(frozen=True, kw_only=True)
class Kind(Generic[P, R]):
    """All that is needed to read a stored run of one command. `commands/kinds.py` lists them."""

    name: str
    plan_type: type[P]
    # A stored sample for which this is false is damaged.
    could_have_taken: Callable[[P, Sample], bool]
    conclude: Callable[["Run[P]"], "Conclusion[P, R]"]
    # The function that makes a `Report` of a conclusion, as `module:name`. Plotting libraries are slow to import.
    report: str
    # The budgets of a run for which the user set none.
    default_budget: Callable[[P], Budget] = lambda plan: UNLIMITED
    # Whether its best.json is for `apply`, and so worth a copy in the working directory.
    copies_best: bool = False


@dataclass(frozen=True)
class Run(Generic[P]):
    """Everything else about a run is derived from these."""

    kind: Kind[P, Any]
    folder: Path
    plan: P
    # Where each rank measured. Imported logs and profiles have none.
    places: Sequence[RankInfo]
    samples: Sequence[Sample]

    def conclude(self) -> "Conclusion[P, Any]":
        return self.kind.conclude(self)


@dataclass(frozen=True)
class Conclusion(Generic[P, R]):
    run: Run[P]
    best: R
    ranking: Ranking
    confirmation: Comparison | None

    def with_best(self, best: Any) -> "Conclusion[P, Any]":
        return Conclusion(self.run, best, self.ranking, self.confirmation)

    def report(self) -> "Report":
        report: Report = pkgutil.resolve_name(self.run.kind.report)(self)
        return report


def _choose(baseline: str, ranking: Ranking, confirmation: Comparison | None) -> tuple[Verdict, str]:
    if confirmation is None:
        leader = ranking.leader(ranking.measured())
        return "unconfirmed", leader.key if leader else baseline
    challenger = confirmation.keys["challenger"]
    return ("improved", challenger) if confirmation.gain.improved and challenger != baseline else ("no-gain", baseline)


def _findings(run: Run[Any]) -> tuple[Finding, ...]:
    of_machine = (finding for place in run.places for finding in place.warnings_about_speeds)
    unread = [finding for place in run.places for finding in place.findings if finding.code == "health-unread"][:1]
    failures = {(sample.request.key, sample.wrong_data): sample for sample in run.samples if sample.error}
    return tuple(dict.fromkeys([*of_machine, *run.plan.findings, *map(failure_finding, failures.values()), *unread]))


def decide(
    run: Run[P],
    candidates: Sequence[Candidate] = (),
    weights: Mapping[str, float] = CostModel.weights,
    samples: Sequence[Sample] | None = None,
) -> Conclusion[P, Result]:
    """The part of a conclusion that is the same for all commands.

    By default the candidates are the baseline and whatever was sampled, and all samples bear on the verdict.
    """
    samples = run.samples if samples is None else samples
    keys = dict.fromkeys([run.plan.baseline, *(sample.request.key for sample in samples)])
    candidates = candidates or [Candidate(key) for key in keys]
    ranking, confirmation = rank(candidates, weights, samples), read_comparison(samples, "confirm", weights)
    verdict, key = _choose(run.plan.baseline, ranking, confirmation)
    wrong = disqualified_keys(samples)
    wrong |= {key for key, measured in CandidateSet(candidates).measured_as.items() if measured in wrong}
    first = run.places[0] if run.places else None
    result = Result(
        kind=run.plan.kind,
        verdict=verdict,
        key=key,
        gain=confirmation.gain if confirmation else None,
        pairs=confirmation.pairs if confirmation else 0,
        disqualified=tuple(sorted(wrong)),
        nvme_path=first.path if first else None,
        host=first.host if first else None,
        fs_id=first.drive.fs_id if first else None,
        health=first.health if first else (),
        ranks=run.plan.ranks,
        hosts=len({place.host for place in run.places}) or 1,
        written_bytes=sum(sample.written_bytes for sample in run.samples),
        measuring_seconds=sum(sample.spent_seconds for sample in run.samples),
        findings=_findings(run),
    )
    return Conclusion(run, result, ranking, confirmation)
