"""A conclusion in words and short tables, shared by the terminal, the page and Markdown."""

import json
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from nvmebench.checkpoint import methods
from nvmebench.runs.best import Best, Measured
from nvmebench.runs.conclusion import Conclusion
from nvmebench.search.protocol import Sample
from nvmebench.settings import DEFAULTS, Setting
from nvmebench.shell import command_line, export_line
from nvmebench.units import format_duration, format_size, format_speed


@dataclass(frozen=True)
class Table:
    header: tuple[str, ...]
    rows: list[tuple[str, ...]]
    caption: str = ""


def name_of(measured: Measured | None) -> str:
    return "unknown" if measured is None else str(measured.aio) if measured.aio else methods.describe(measured.key)


def pick_of(best: Best) -> Measured:
    return Measured(best.key or "", best.aio, best.read_bytes_per_second, best.write_bytes_per_second)


def verdict_sentence(best: Best) -> str:
    pick = name_of(pick_of(best))
    if best.gain is None:
        measured = best.read_bytes_per_second or best.write_bytes_per_second
        return f"Unconfirmed: {pick} leads, but that may be luck." if measured else "Unconfirmed: nothing leads yet."
    if best.verdict == "improved":
        return f"Improved: {pick} beats the baseline by {best.gain}."
    if best.challenger and best.challenger.key == best.key:
        return f"No gain: nothing differed from the baseline, {pick}, which measured {best.gain} against itself."
    doubt = ", which does not rule out 10%" * best.gain.inconclusive
    return f"No gain: keep the baseline, {pick}; the best challenger measured {best.gain}{doubt}."


def aio_block(aio: Setting) -> str:
    return json.dumps({"aio": aio.as_dict()}, indent=2)


def side_results(conclusion: Conclusion) -> list[str]:
    best, lines = conclusion.best, []
    saves = (s for s in conclusion.run.samples if (s.request.key, s.request.op) == (methods.CEILING, "write"))
    ceiling = [sample.bytes_per_second for sample in saves if methods.CEILING not in conclusion.standings.failed]
    if ceiling and best.write_bytes_per_second:
        ratio = median(ceiling) / best.write_bytes_per_second
        lines.append(f"DeepNVMe could add at most {ratio:.1f}×: aio_handle writes the same tensors that much faster.")
    if best.env_gain:
        outcome = "a confirmed gain, apart from the aio result" if best.env else "no confirmed gain"
        lines.append(f"Huge pages: reads are {best.env_gain} as fast; {outcome}.")
    if best.gds:
        duel = f" Against the bounce path it measured {best.gds.gain}." if best.gds.gain else ""
        lines.append(f"gds_handle's mode: {best.gds.mode} ({best.gds.evidence}).{duel}")
    if best.sustained_bytes_per_second:
        lines.append(f"Sustained: {format_speed(best.sustained_bytes_per_second)} at the end of the sustained run.")
    return lines


def _checkpoint_table(conclusion: Conclusion) -> Table:
    best, rows = conclusion.best, []
    good = [sample for sample in conclusion.run.samples if not sample.error and sample.request.stage == "grid"]
    confirmed = conclusion.confirmation.samples if conclusion.confirmation else []

    def own(key: str, op: str) -> list[Sample]:
        """The confirmation's where there are any: the search's own samples flatter its winner."""
        found = ([s for s in pool if (s.request.key, s.request.op) == (key, op)] for pool in (confirmed, good))
        return next(filter(None, found), [])

    for key in conclusion.run.plan.settings:
        saves, loads = own(key, "write"), own(key, "read")
        if saves and loads and key not in conclusion.standings.failed:
            times = (
                [s.blocked_seconds or s.seconds for s in saves],
                [s.seconds for s in saves],
                [s.seconds for s in loads],
            )
            role = "chosen" if key == best.key else "baseline" if key == methods.BASELINE else ""
            speed = format_speed(median(sample.bytes_per_second for sample in saves))
            rows.append((role, methods.describe(key), *(f"{median(values):.3f} s" for values in times), speed))
    caption = "Medians. Blocked is how long training waits; durable is when the data is synced. Loads start uncached."
    return Table(("", "Method", "Blocked", "Durable", "Load", "Save speed"), rows, caption)


def result_table(conclusion: Conclusion) -> Table:
    best = conclusion.best
    if best.kind == "checkpoint":
        return _checkpoint_table(conclusion)
    if best.challenger:
        entries = [
            ("baseline", best.baseline),
            ("winner" if best.verdict == "improved" else "challenger", best.challenger),
        ]
        caption = f"Medians of {best.pairs} fresh, interleaved pairs"
    else:
        entries = [("leader", pick_of(best)), *(("runner-up", a) for a in best.alternatives[:5] if a.key != best.key)]
        caption = "Estimates from the search"
    rows: list[tuple[str, ...]] = [
        (role, name_of(one), format_speed(one.read_bytes_per_second), format_speed(one.write_bytes_per_second))
        for role, one in entries
        if one and (one.read_bytes_per_second or one.write_bytes_per_second)
    ]
    caption += f", in passes of {format_size(best.workload['size_bytes'])}" + f" on each of {best.ranks} ranks" * (
        best.ranks > 1
    )
    if best.measuring_seconds:
        caption += (
            f". Measured for {format_duration(best.measuring_seconds)} and wrote {format_size(best.written_bytes)}"
        )
    return Table(("", "Setting", "Read", "Write"), rows, f"{caption}.")


def snippets(conclusion: Conclusion) -> list[tuple[str, str]]:
    """Titled Python for the chosen way of saving, and for the leader among those for the other kind of job."""
    chosen = conclusion.best.key or methods.BASELINE
    others = [c.key for c in conclusion.standings.measured() if c.key.partition("-")[0] != chosen.partition("-")[0]]
    titles = {chosen: "Python to use"} | {
        key: f"If your job uses {key.partition('-')[0].upper()}" for key in others[:1]
    }
    aio = conclusion.run.plan.checkpoint_aio or DEFAULTS
    return [
        (title, f"# {methods.describe(key)}\n{methods.snippet(key, aio).rstrip()}") for key, title in titles.items()
    ]


def apply_lines(conclusion: Conclusion, best_path: Path) -> str:
    best, command = conclusion.best, conclusion.run.plan.command
    config = command[command.index("--config") + 1] if "--config" in command[:-1] else "ds_config.json"
    exports = [export_line(name, value) for name, value in best.env.items()]
    return "\n".join([command_line("nvmebench", "apply", best_path, Path(config)), *exports])


def circumstances(conclusion: Conclusion) -> list[tuple[str, str]]:
    plan, places = conclusion.run.plan, conclusion.run.machine.places
    facts = [("Started", plan.created), ("Workload", f"{plan.workload.describe()}, on {plan.device} tensors")]
    facts.append(("Ranks", str(plan.ranks)))
    for place in places:
        facts += [
            ("Machine", f"{place.host}: {place.cpus} CPUs" + f", {place.gpu}" * bool(place.gpu)),
            ("Drive", f"{place.host}:{place.path} is {place.drive}, {place.drive.sector_bytes}-byte sectors"),
            ("Versions", ", ".join(f"{name} {version}" for name, version in place.versions.items())),
        ]
    nodes = [f"rank {place.rank}: {place.numa_node}" for place in places if place.numa_node is not None]
    facts += [("NUMA nodes", ", ".join(nodes))] if nodes else []
    launcher = " (under torchrun)" * plan.torchrun
    return [*dict.fromkeys(facts), (f"Command{launcher}", command_line("nvmebench", *plan.command))]
