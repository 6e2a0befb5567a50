"""What a kind of run has to say about itself. `execute` does the rest."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, cast

from nvmebench.errors import InputError
from nvmebench.observer import Observer
from nvmebench.runs.best import R
from nvmebench.runs.conclusion import Conclusion, Decision, decide
from nvmebench.runs.folder import SAMPLES, Run, find_run, kind_of, open_run
from nvmebench.runs.journal import Journal
from nvmebench.runs.options import RunOptions
from nvmebench.runs.plan import CommonFields, P, Plan
from nvmebench.search.budget import UNLIMITED_BYTES, Budget
from nvmebench.search.candidates import Candidate
from nvmebench.search.confirm import Pairing
from nvmebench.search.costs import CostModel
from nvmebench.search.grid import search_all
from nvmebench.search.samples import Sample, SampleSize
from nvmebench.search.session import Sampler, Session
from nvmebench.workers.context import Needs, RunContext

if TYPE_CHECKING:
    from nvmebench.runs.report import Report

DEFAULT_SECONDS = 3600.0
_KINDS: dict[str, type["Experiment[Any, Any]"]] = {}


class Experiment(ABC, Generic[P, R]):
    """One plan, and how it is carried out and read. The type parameters are its plan and its result.

    A subclass that sets `kind` can open stored runs of that kind.
    """

    kind: ClassVar[str]
    plan_type: ClassVar[type[Plan]] = Plan
    conclusion_type: ClassVar[type[Conclusion[Any, Any]]] = Conclusion
    # Whether its best.json is for `apply`, and so worth a copy in the working directory.
    copies_best: ClassVar[bool] = False

    def __init_subclass__(cls, **arguments: Any) -> None:
        super().__init_subclass__(**arguments)
        if "kind" in vars(cls):
            _KINDS[cls.kind] = cls

    def __init__(self, plan: P) -> None:
        self.plan = plan

    @abstractmethod
    def candidates(self, samples: Sequence[Sample]) -> Sequence[Candidate]:
        """What it chooses between, the baseline included. That may depend on the samples so far."""

    @abstractmethod
    def sampler(self, context: RunContext, observer: Observer) -> Sampler | None:
        """How a candidate is measured; None if all samples are imported."""

    def values_of(self, key: str) -> dict[str, Any]:
        """A candidate's columns in the table of samples."""
        return {}

    def cost_model(self) -> CostModel:
        return CostModel()

    def default_budget(self) -> Budget:
        return Budget(DEFAULT_SECONDS, UNLIMITED_BYTES)

    def describe(self, context: RunContext) -> str:
        """The plan in words, shown before anything is measured."""
        return ""

    def import_samples(self, context: RunContext, journal: Journal, observer: Observer) -> None:
        """Add the samples that another program takes, as far as the journal lacks them. No budget covers this."""

    def search(self, session: Session) -> None:
        """Take the samples that the session lacks, ending with a confirmation."""
        search_all(session, self.candidates(session.samples), self.plan.baseline, Pairing(SampleSize()))

    def could_have_taken(self, sample: Sample) -> bool:
        """A stored sample for which this is false is damaged."""
        return sample.request.op in self.cost_model().weights

    def deciding_samples(self, samples: Sequence[Sample]) -> Sequence[Sample]:
        """Those that bear on the verdict."""
        return samples

    def result(self, run: Run[P], decision: Decision) -> R:
        """What goes into best.json."""
        return cast(R, decision.result)

    def report(self, conclusion: Conclusion[P, R]) -> "Report":
        """Import the report's function in here: plotting libraries are slow to load, and a dry run needs none."""
        from nvmebench.runs.report import report

        return report(conclusion, self.values_of)

    @classmethod
    def open(cls, folder: Path) -> Run[P]:
        run = open_run(folder, cast(type[P], cls.plan_type))
        experiment = cls(run.plan)
        for number, sample in enumerate(run.samples, 1):
            if not experiment.could_have_taken(sample):
                where = f"{folder / SAMPLES}, line {number},"
                raise InputError(f"{where} is damaged: it is no sample of this run. Restore it, or measure again.")
        return run

    def conclude(self, run: Run[P]) -> Conclusion[P, R]:
        weights = self.cost_model().weights
        decision = decide(run, self.candidates(run.samples), weights, self.deciding_samples(run.samples))
        return self.conclusion_type(self, run, self.result(run, decision), decision.ranking, decision.confirmation)


class Planner(ABC, Generic[P, R]):
    """What the user asked for, and how that becomes a plan."""

    experiment_type: type[Experiment[P, R]]
    # Whether the run may go to a temporary folder if the working directory is not writable.
    stores_anywhere: ClassVar[bool] = False

    def __init__(self, options: RunOptions) -> None:
        self.options = options

    def needs(self, resumed: P | None) -> Needs:
        return Needs()

    @abstractmethod
    def make_plan(self, context: RunContext, common: CommonFields, observer: Observer) -> P: ...

    def check_same(self, run: Run[P]) -> None:
        """Call `refuse_change` for the arguments of its own that a resumed run must keep."""

    def experiment(self, plan: P) -> Experiment[P, R]:
        return self.experiment_type(plan)


def open_stored(path: Path) -> tuple[Experiment[Any, Any], Run[Any]]:
    """A stored run of any experiment whose module has been imported."""
    folder = find_run(path)
    kind = kind_of(folder)
    if kind not in _KINDS:
        raise InputError(f"{folder} is a run of `{kind}`, which this nvmebench does not know. Upgrade nvmebench.")
    run = _KINDS[kind].open(folder)
    return _KINDS[kind](run.plan), run
