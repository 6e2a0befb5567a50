"""What a checkpoint proof shows."""

from collections.abc import Callable

import pandas as pd

from nvmebench.commands.verify.plan import NEW
from nvmebench.commands.verify.proof.plan import (
    CONTROL,
    EXPORT,
    GATHERED_EXPORT,
    RESTORE,
    RESUME,
    RUN,
    SWAP_EXPORT,
    Outcome,
    ProofPlan,
    ProofResult,
)
from nvmebench.report.canvas import Section
from nvmebench.report.content import Fact, Table
from nvmebench.runs.report import RunReport

_LABELS = {
    RESUME: "Resume: load_checkpoint",
    RESTORE: "Resume: then restore_nvme_optimizer",
    EXPORT: "Export: zero_to_fp32",
    SWAP_EXPORT: "Export: nvme_fp32_state_dict",
    GATHERED_EXPORT: "Export: save_16bit_model",
}
_COLUMNS = {NEW: "DeepSpeed alone", RUN: "Under nvmebench run", CONTROL: "The control, in RAM"}
_VERDICTS = {"passed": "Passed", "failed": "Failed", "unconfirmed": "Unconfirmed"}
_RESUMES = {True: "resumes exactly", False: "does not resume exactly", None: "may or may not resume exactly"}
_EXPORTS = {True: "exports its true weights", False: "does not export its true weights", None: "is unproven"}


class ProofReport(RunReport[ProofPlan, ProofResult]):
    def name_of(self, key: str) -> str:
        return self.plan.sides[key].name if key in self.plan.sides else key

    def headline(self) -> str:
        proof = self.best.checkpoint
        return (
            f"{_VERDICTS[self.best.verdict]}: on DeepSpeed {proof.deepspeed}, a job with "
            f"{self.name_of(self.plan.judged)} {_RESUMES[proof.resume_exact]}, "
            f"and zero_to_fp32 {_EXPORTS[proof.export_correct]}."
        )

    def remarks(self) -> list[str]:
        proof = self.best.checkpoint
        if not proof.resumed_losses or proof.resumed_losses == proof.losses:
            return []
        unbroken, resumed = (", ".join(f"{loss:.6g}" for loss in one) for one in (proof.losses, proof.resumed_losses))
        return [f"The losses after the checkpoint were {unbroken} without a stop, and {resumed} after resuming."]

    def _cell(self, outcome: Outcome | None) -> str:
        if outcome is None:
            return ""
        if outcome.correct:
            return "right"
        return "fails" if outcome.error else f"{outcome.wrong_tensors} of {self.best.checkpoint.tensors} tensors wrong"

    def table(self) -> Table:
        proof = self.best.checkpoint
        sides = {NEW: proof.config, RUN: proof.run, CONTROL: proof.control}
        columns = {key: side for key, side in sides.items() if key in self.plan.sides}
        rows = [(_LABELS[way], *(self._cell(side.get(way)) for side in columns.values())) for way in proof.config]
        caption = "Right means equal in every bit to the weights of the run that never stopped, in its precision."
        return Table(("", *map(_COLUMNS.__getitem__, columns)), rows, caption)

    def job(self) -> str:
        return f"synthetic: {self.plan.job_words}"

    def own_facts(self) -> list[Fact]:
        proof = self.best.checkpoint
        swapped = f"{proof.swapped_sub_groups} of {proof.sub_groups} on NVMe"
        return [Fact("Synthetic job", self.plan.job_words), Fact("The optimizer's sub-groups", swapped)]

    def aspects(self) -> dict[str, object]:
        return {**super().aspects(), "workload": self.plan.job_words, "way of measuring": "a test of checkpoints"}

    def samples_of(self, key: str) -> pd.DataFrame:
        """None of them times a step."""
        return self.good_samples.iloc[:0]

    def chosen_speeds(self) -> dict[str, str]:
        return {}

    def sections(self) -> list[Callable[[], Section]]:
        return []
