"""What the report of a checkpoint run shows."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from packaging.version import InvalidVersion, Version

from nvmebench.commands.checkpoint.methods import CEILING, method_of, snippet
from nvmebench.commands.checkpoint.plan import CheckpointPlan
from nvmebench.drive.transfers.report import TransferReport
from nvmebench.report.canvas import Section
from nvmebench.report.content import Table
from nvmebench.report.figures import rows_panel
from nvmebench.runs.report import DOTS
from nvmebench.search.samples import Sample, in_stages
from nvmebench.units import counted, format_size, format_speed


class CheckpointReport(TransferReport[CheckpointPlan]):
    name_headings = ("Method",)

    def name_of(self, key: str) -> str:
        return method_of(key).name

    def _samples_of(self, key: str, op: str) -> list[Sample]:
        """The confirmation's where there are any: the search's own samples flatter its winner."""
        if key in self.conclusion.ranking.failed:
            return []
        confirmation = self.conclusion.confirmation
        pools = (confirmation.samples if confirmation else [], in_stages(self.run.samples, "grid"))
        found = ([s for s in pool if (s.request.key, s.request.op) == (key, op) and not s.error] for pool in pools)
        return next(filter(None, found), [])

    def job(self) -> str:
        return f"checkpoints of {format_size(self.plan.checkpoint_bytes)}, on {counted(self.plan.ranks, 'rank')}"

    def remarks(self) -> list[str]:
        saves, chosen_speed = self._samples_of(CEILING.key, "write"), self.best.write_bytes_per_second
        if not saves or not chosen_speed:
            return []
        ratio = median(sample.bytes_per_second for sample in saves) / chosen_speed
        if ratio <= 1:
            return ["DeepNVMe could add nothing: aio_handle writes the same tensors no faster."]
        return [f"DeepNVMe could add at most {ratio:.1f}×: aio_handle writes the same tensors that much faster."]

    def table(self) -> Table:
        rows = []
        for key in self.plan.settings:
            saves, loads = self._samples_of(key, "write"), self._samples_of(key, "read")
            if saves and loads:
                blocked = [sample.blocked_seconds or sample.seconds for sample in saves]
                times = (blocked, [sample.seconds for sample in saves], [sample.seconds for sample in loads])
                speed = format_speed(median(sample.bytes_per_second for sample in saves))
                role = next(iter(self.tags_of(key)), "")
                rows.append((role, self.name_of(key), *(f"{median(values):.3f} s" for values in times), speed))
        caption = (
            "Medians. Blocked is how long training waits; durable is when the data is synced. Loads start uncached."
        )
        return Table(("", "Method", "Blocked", "Durable", "Load", "Save speed"), rows, caption)

    def blocks(self) -> list[tuple[str, str]]:
        """Python for the chosen way of saving, and for the leader among those for the other kind of job."""
        chosen = method_of(self.best.chosen.key)
        ranked = (method_of(candidate.key) for candidate in self.conclusion.ranking.measured())
        titles = {} if chosen.key in self.best.disqualified else {chosen: "Python to use"}
        if other := next((method for method in ranked if method.job != chosen.job), None):
            titles[other] = f"If your job uses {other.job}"
        code = partial(snippet, aio=self.plan.checkpoint_aio, deepspeed=self._deepspeed())
        return [(title, f"# {method.name}\n{code(method).rstrip()}") for method, title in titles.items()]

    def _deepspeed(self) -> Version | None:
        """The one that was measured."""
        with suppress(LookupError, InvalidVersion):
            return Version(self.run.machine.places[0].versions["deepspeed"])
        return None

    def next_step(self, best_path: Path | None) -> str:
        return "\n\n".join(f"{title}:\n\n{text}" for title, text in self.blocks())

    def json_fields(self) -> dict[str, Any]:
        return {"snippets": [text for _, text in self.blocks()]}

    def own_sections(self) -> list[Callable[[], Section]]:
        return [self.methods_section]

    def methods_section(self) -> Section:
        samples = self.good_samples[self.good_samples.stage != "calibrate"]
        saves = samples[samples.op == "write"]
        frames = {
            ("checkpoint", "Saving until durable (write), and loading (read)"): samples.assign(value=samples.seconds),
            ("blocked", "Time that a save blocks training"): saves.assign(value=saves.blocked_seconds),
        }
        panels = [
            rows_panel(*names, {method_of(key).label: found for key, found in frame.groupby("setting")}, "time (s)")
            for names, frame in frames.items()
            if len(saves)
        ]
        return Section("All methods", DOTS, panels)
