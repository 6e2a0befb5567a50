"""What `sweep`, `tune` and `import` share: their candidates are `aio` settings."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from nvmebench.drive import huge_pages, sustained
from nvmebench.drive.candidates import candidates_of, indistinct_depths
from nvmebench.drive.drive_limit import read_limit, unprobed_findings
from nvmebench.drive.gds_mode import mode_of_run
from nvmebench.drive.plan import A, AioPlan
from nvmebench.drive.preparation import SearchSpec
from nvmebench.drive.sampler import AioSampler
from nvmebench.drive.transfers.consistency import confirmation_findings
from nvmebench.drive.transfers.experiment import ALTERNATIVE_STAGE, TransferConclusion, TransferExperiment
from nvmebench.drive.transfers.quality_checks import counter_findings, noise_and_drift
from nvmebench.findings import Finding
from nvmebench.host.limits import HUGE_PAGES_VALUE, HUGE_PAGES_VARIABLE
from nvmebench.observer import Observer
from nvmebench.runs.best import UNLIKE_A_JOB, Best, GdsOutcome
from nvmebench.runs.conclusion import Conclusion, Decision
from nvmebench.runs.folder import Run
from nvmebench.search.candidates import Candidate
from nvmebench.search.comparison import Comparison, read_comparison
from nvmebench.search.samples import SEARCH_STAGES, Sample, in_stages
from nvmebench.search.session import Sampler
from nvmebench.settings import Setting
from nvmebench.units import format_size
from nvmebench.workers.context import RunContext

if TYPE_CHECKING:
    from nvmebench.runs.report import Report


class AioConclusion(TransferConclusion[A]):
    @property
    def paths(self) -> Comparison | None:
        """The bounce path against GDS."""
        return read_comparison(self.run.samples, "paths", self.run.plan.workload.weights)

    @property
    def pages(self) -> Comparison | None:
        """Ordinary pages against huge ones, with the chosen setting."""
        return huge_pages.read_pages(self.run.samples, self.best.chosen.key)


def search_spec(plan: AioPlan, settings: Sequence[Setting]) -> SearchSpec:
    on_libaio = [setting for setting in settings if not setting.use_gds]
    runnable = set(on_libaio)
    on_gds = [setting for setting in settings if setting.use_gds and setting.on_libaio in runnable]
    baseline = Setting.from_key(plan.baseline)
    return SearchSpec(on_libaio, baseline, plan.limits, plan.strategy, on_gds, plan.huge_pages, plan.sustain)


class AioExperiment(TransferExperiment[A]):
    plan_type = AioPlan
    conclusion_type = AioConclusion
    copies_best = True
    # ds_nvme_tune has measured every setting as it is, those on GDS included, and in a process of its own.
    ranks_logs: ClassVar[bool] = False

    def aio_of(self, key: str) -> Setting:
        return Setting.from_key(key)

    def values_of(self, key: str) -> dict[str, Any]:
        return vars(Setting.from_key(key))

    def ranked_as(self, key: str) -> str:
        return Setting.from_key(key).on_libaio.key

    def candidates(self, samples: Sequence[Sample]) -> list[Candidate]:
        plan = self.plan
        return candidates_of(
            (setting for setting in map(Setting.from_key, plan.settings) if self.ranks_logs or not setting.use_gds),
            Setting.from_key(plan.baseline).on_libaio,
            plan.workload.largest_tensor_bytes(self.pass_bytes(samples)),
            sampled={sample.request.key for sample in in_stages(samples, *SEARCH_STAGES)},
            merge=not self.ranks_logs,
        )

    def sampler(self, context: RunContext, observer: Observer) -> Sampler | None:
        return AioSampler(context, self.cost_model(), self.plan)

    def deciding_samples(self, samples: Sequence[Sample]) -> list[Sample]:
        """A crash after the verdict leaves it standing. Wrong data also counts against the same values under GDS."""
        after_verdict = (huge_pages.STAGE, sustained.STAGE, ALTERNATIVE_STAGE)
        kept = [one for one in samples if one.wrong_data or not one.request.stage.startswith(after_verdict)]
        if self.plan.engine != "gds":
            return kept
        wrong = [sample for sample in samples if sample.wrong_data]
        keys = (replace(Setting.from_key(sample.request.key), use_gds=True).key for sample in wrong)
        return kept + [
            replace(s, request=replace(s.request, key=k, stage="")) for s, k in zip(wrong, keys, strict=True)
        ]

    def result(self, run: Run[A], decision: Decision) -> Best:
        best, plan, samples = super().result(run, decision), self.plan, run.samples
        pages, baseline_pages = (huge_pages.read_pages(samples, key) for key in (best.chosen.key, plan.baseline))
        paths, mode = read_comparison(samples, "paths", plan.workload.weights), mode_of_run(samples)
        speeds = {"read": best.read_bytes_per_second, "write": best.write_bytes_per_second}
        sustained_speed, of_sustained = sustained.read_sustained(samples, self.ranked_as(best.chosen.key), speeds)
        limit, confirmation = read_limit(samples, plan.workload, plan.ranks), decision.confirmation
        # A run from release 0.1.0 searched on ordinary pages, and tried huge ones afterwards.
        deciding = huge_pages.deciding_trial(samples) or pages
        lacks_pages = not deciding and not (limit and limit.read_bytes_per_second)
        findings = (
            *best.findings,
            *([] if self.ranks_logs else noise_and_drift(decision.ranking)),
            *counter_findings([s for s in samples if not s.error], run.machine.places, plan.workload),
            *of_sustained,
            *(self._missing_comparisons(lacks_pages, paths) if confirmation else []),
            *self._size_notes(samples, decision.ranking.candidates, best.chosen.key),
            *(confirmation_findings(samples, confirmation, limit) if confirmation else []),
            *(unprobed_findings(samples, plan.workload.weights) if confirmation and not limit else []),
            *([UNLIKE_A_JOB] if mode and not plan.is_like_a_job else []),
        )
        return replace(
            best,
            env={HUGE_PAGES_VARIABLE: HUGE_PAGES_VALUE} if huge_pages.gains_from_pages(deciding) else {},
            drive_limit=limit,
            on_huge_pages=any(s.request.huge_pages for s in in_stages(samples, *SEARCH_STAGES, "confirm")),
            env_gain=pages.gain if pages else None,
            env_gain_baseline=baseline_pages.gain if baseline_pages else None,
            gds=GdsOutcome(*mode, paths.gain if paths else None, plan.is_like_a_job) if mode else None,
            sustained_bytes_per_second=sustained_speed,
            findings=findings,
        )

    def _missing_comparisons(self, lacks_pages: bool, paths: Comparison | None) -> Iterator[Finding]:
        if self.plan.huge_pages and lacks_pages:
            seen = "Huge pages were not tried to the end: time ran out, or the trial failed."
            yield Finding("note", "huge pages", seen, code="huge-pages-untried")
        if self.plan.engine == "gds" and not paths:
            seen = "GDS was not compared with the bounce path: its settings failed, or were too slow through libaio."
            yield Finding(
                "warning", "GDS", seen, "Run `nvmebench doctor`, or try other settings.", code="gds-not-compared"
            )

    def _size_notes(self, samples: Sequence[Sample], candidates: Sequence[Candidate], chosen: str) -> Iterator[Finding]:
        workload, depths = self.plan.workload, indistinct_depths(candidates)
        if depths:
            key = chosen if chosen in depths else max(depths, key=lambda key: len(depths[key]))
            example, tensor_bytes = Setting.from_key(key), workload.largest_tensor_bytes(self.pass_bytes(samples))
            seen = (
                f"With tensors of {format_size(tensor_bytes)}, depths above tensor / (block size × threads) could not "
                f"be told apart: {', '.join(map(str, depths[key]))} at {format_size(example.block_size)} × "
                f"{example.intra_op_parallelism}, {'the chosen setting' if key == chosen else 'for example'}."
            )
            yield Finding("note", "queue depth", seen, "A larger --io-size separates them.", code="queue-depths-alike")
        real = workload.real_size_bytes
        confirmed = next((sample.request.size_bytes for sample in in_stages(samples, "confirm")), None)
        if real and confirmed and confirmed < real:
            seen = f"The job's real sizes need passes of {format_size(real)}; {format_size(confirmed)} fitted."
            yield Finding(
                "note",
                "transfer size",
                seen,
                "Raise the budgets to confirm at the real sizes.",
                code="real-sizes-unconfirmed",
            )

    def report(self, conclusion: Conclusion[A, Best]) -> "Report":
        from nvmebench.drive.report import report

        return report(conclusion)
