"""What a run of `verify` shows."""

from nvmebench.commands.verify.plan import NEW, OLD, Compared, SideResult, StepResult, VerifyPlan
from nvmebench.report.content import Fact, Table
from nvmebench.runs.report import RunReport
from nvmebench.units import counted, format_size

_SENTENCES = {
    "improved": "Use {new}",
    "slower": "Keep {old}",
    "no-gain": "No difference shown",
    "inconclusive": "No recommendation, because the losses are not shown to agree",
}


def _peak(side: SideResult) -> list[str]:
    return [format_size(side.peak_ram_bytes)] if side.peak_ram_bytes else []


def _steps_table(best: StepResult, steps: int) -> Table:
    sides = [side for side in (best.config, best.against) if side]
    rows = [(side.name, f"{side.mean_step_seconds:.3f} s", f"{side.io_share:.0%}", *_peak(side)) for side in sides]
    header = ("Config", "Step", "Waiting for I/O", *(["Peak RAM"] if any(map(_peak, sides)) else []))
    return Table(header, rows, f"Geometric means over launches of {counted(steps, 'timed step')} each.")


class VerifyReport(RunReport[Compared, StepResult]):
    def name_of(self, key: str) -> str:
        return self.plan.sides[key].name if key in self.plan.sides else key

    def headline(self) -> str:
        if self.best.gain is None:
            return "Unconfirmed: not all pairs have been trained."
        new, old = self.name_of(NEW), self.name_of(OLD)
        lead = _SENTENCES[self.best.verdict].format(new=new, old=old)
        return f"{lead}: {new} steps at {self.best.gain} the speed of {old}."

    def remarks(self) -> list[str]:
        agree = self.best.losses_agree
        remarks: list[str] = []
        for side in self.plan.sides.values():
            if side.env:
                remarks.append(f"Only {side.name} ran with {' '.join(map('='.join, side.env.items()))}, from --best.")
        return remarks if agree is None else [*remarks, f"The losses {'agree' if agree else 'differ'}."]

    def table(self) -> Table:
        return _steps_table(self.best, self.plan.steps)

    def own_facts(self) -> list[Fact]:
        size, device = f"{self.best.parameters:,} parameters", f"on the {self.best.device.upper()}"
        if isinstance(self.plan, VerifyPlan):
            return [Fact("Synthetic model", f"{size} in {len(self.plan.synthetic.model.shapes)} layers, {device}")]
        return [Fact("Your job", f"{size}, {device}")]

    def job(self) -> str:
        (fact,) = self.own_facts()
        return f"{fact.name.lower()}: {fact.text}"

    def aspects(self) -> dict[str, object]:
        return {"workload": self.own_facts()[0].text, **super().aspects()}

    def side_labels(self) -> tuple[str, str]:
        return self.name_of(OLD), self.name_of(NEW)
