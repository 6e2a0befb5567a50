"""The report of a run over `aio` settings, and the parts that it shares with other runs that time reads and writes."""

import json
import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from statistics import median
from typing import Any

import pandas as pd

from nvmebench.aio_setting import Setting
from nvmebench.drive import huge_pages
from nvmebench.drive.best import Best
from nvmebench.drive.drive_limit import describe_limit
from nvmebench.drive.drops import since_last_drop
from nvmebench.drive.figures import (
    SPEED,
    factors_section,
    heat_maps_section,
    lasting_section,
    pages_section,
    ranks_section,
    time_section,
)
from nvmebench.drive.fio import fio_job
from nvmebench.drive.plan import AioPlan, TransferPlan
from nvmebench.knobs import AXES, KNOBS
from nvmebench.report.content import MAX_LISTED, Cell, Fact, Listing, Table, number_cell
from nvmebench.report.figures import Section
from nvmebench.runs.folder import BEST
from nvmebench.runs.frames import ColumnsOf, no_columns, ranks_frame, samples_frame
from nvmebench.runs.report import (
    DriveSpeed,
    NameOf,
    Report,
    chosen_key,
    confirmation_section,
    run_aspects,
    run_facts,
    samples_by_role,
    side_labels,
    subject,
    verdict_headline,
)
from nvmebench.runs.run import Conclusion, Run
from nvmebench.search.candidates import CandidateSet
from nvmebench.search.comparison import Comparison
from nvmebench.search.ranking import Ranking
from nvmebench.search.samples import SEARCH_STAGES
from nvmebench.search.stats import NOTABLE_RATIO
from nvmebench.shell import command_line
from nvmebench.units import GIB, counted, few_of, format_duration, format_size, format_speed

# With fewer samples of an op, a setting counts as only screened.
_WELL_MEASURED = 3
_RUNNERS_UP = 5
_MIN_TO_BE_ALIKE = 4


def setting_name(key: str) -> str:
    return str(Setting.from_key(key))


def setting_columns(key: str) -> dict[str, Any]:
    return vars(Setting.from_key(key))


def speed_samples(run: Run[Any], columns_of: ColumnsOf = no_columns) -> pd.DataFrame:
    """The samples that did not fail, with their speed in GiB/s as their `value`."""
    samples = samples_frame(run, columns_of)
    good = samples[samples.error.isna()]
    return good.assign(value=good.bytes_per_second / GIB)


def chosen_speeds(best: Best) -> dict[str, str]:
    return {"Read": format_speed(best.read_bytes_per_second), "Write": format_speed(best.write_bytes_per_second)}


def workload_fact(plan: TransferPlan) -> Fact:
    return Fact("Workload", f"{plan.workload.describe()}, on {plan.device} tensors")


def transfer_aspects(conclusion: Conclusion[Any, Any], name_of: NameOf) -> dict[str, object]:
    plan, best = conclusion.run.plan, conclusion.best
    return {
        "workload": plan.workload.describe(),
        "transfer size": format_size(best.workload["size_bytes"]),
        "tensor device": plan.device,
        **run_aspects(conclusion, name_of),
    }


def pages_aspect(best: Best) -> dict[str, object]:
    return {"kind of pages": "huge" if best.on_huge_pages else "ordinary"}


def roles_of(plan: TransferPlan, best: Best, key: str) -> list[str]:
    return [role for role, one in (("chosen", best.key), ("baseline", plan.baseline)) if one == key]


def settings_frame(
    conclusion: Conclusion[Any, Best], samples: pd.DataFrame, columns_of: ColumnsOf = no_columns
) -> pd.DataFrame:
    """One row for each setting of the plan, best first. Speeds are medians of its own search samples."""
    plan, best, ranking = conclusion.run.plan, conclusion.best, conclusion.ranking
    left_out = {key: reason for reason, keys in plan.left_out.items() for key in keys}
    keys = list(dict.fromkeys([plan.baseline, *plan.settings, *left_out]))
    values = list(map(columns_of, keys))
    table = pd.DataFrame(values, index=pd.Index(keys, name="setting"), columns=[knob.name for knob in KNOBS])
    searched = samples[samples.stage.isin([*SEARCH_STAGES, "gds"])]
    for op in ("read", "write"):
        speeds = searched[searched.op == op].groupby("setting").bytes_per_second
        table[f"{op}_bytes_per_second"] = speeds.median()
        table[f"{op}_samples"] = speeds.size().reindex(table.index, fill_value=0)
    table["cpu_seconds_per_byte"] = (searched.cpu_seconds / searched.moved_bytes).groupby(searched.setting).median()
    table["blocked_seconds"] = searched.groupby("setting").blocked_seconds.median()
    counts = table[[f"{op}_samples" for op in plan.workload.weights]]
    measured_as = CandidateSet(ranking.candidates).measured_as

    def status(key: str, fewest: int, most: int) -> tuple[str, str]:
        if key in left_out:
            return "left out", left_out[key]
        if key in ranking.failed:
            return "failed", "data came back wrong" if key in best.disqualified else ""
        if measured_as.get(key, key) != key:
            return "same", measured_as[key]
        return "measured" if fewest >= _WELL_MEASURED else "screened" if most else "skipped", ""

    table[["status", "detail"]] = list(map(status, keys, counts.min(axis=1), counts.max(axis=1)))
    table["place"] = pd.Series({one.key: place for place, one in enumerate(ranking.measured(), 1)}, dtype="Int64")
    return table.sort_values(["place", "read_bytes_per_second"], ascending=[True, False], kind="stable")


def settings_listing(
    plan: TransferPlan,
    best: Best,
    table: pd.DataFrame,
    headings: Sequence[str],
    cells_of: Callable[[str], list[Cell]],
    tags_of: Callable[[str], list[str]] = lambda key: [],
) -> Listing:
    """`cells_of` names a setting, under `headings`. `tags_of` gives further words for its status."""
    rows = []
    # The chosen setting and the baseline are listed, however they rank.
    is_marked = table.index.isin([best.key, plan.baseline])
    listed = table[is_marked | ((~is_marked).cumsum() <= MAX_LISTED - is_marked.sum())]
    for row in listed.itertuples():
        status = f"same as {row.detail}" if row.status == "same" else ": ".join(filter(None, [row.status, row.detail]))
        status = ", ".join([*roles_of(plan, best, row.Index), *tags_of(row.Index), status])
        speeds = [number_cell(speed / GIB) for speed in (row.read_bytes_per_second, row.write_bytes_per_second)]
        counts = [number_cell(count, str) for count in (row.read_samples, row.write_samples)]
        cpu = number_cell(row.cpu_seconds_per_byte * GIB)
        rows.append([number_cell(row.place, str), *cells_of(row.Index), *speeds, *counts, cpu, (status, status)])
    header = ("Place", *headings, "Read GiB/s", "Write GiB/s", "Reads", "Writes", "CPU s/GiB", "Status")
    return Listing(header, rows, left_out=len(table) - len(listed))


def _setting_cells(key: str) -> list[Cell]:
    values = ((knob, getattr(Setting.from_key(key), knob.name)) for knob in AXES.values())
    return [(knob.show(value), float(value)) for knob, value in values]


def _setting_tags(key: str) -> list[str]:
    return ["gds_handle"] if Setting.from_key(key).use_gds else []


def _headline(best: Best, on_settings: str, pages: Comparison | None) -> str:
    """`on_settings` is the verdict on the settings alone. It leads unless huge pages gain more."""
    if not (best.env and pages and best.gain) or best.env_gain_just_freed:
        return on_settings
    advice = f"Turn on huge pages: they make reads {pages.gain} as fast."
    if best.verdict != "improved":
        return advice
    if best.gain.ratio > pages.gain.ratio:
        return f"{on_settings} Huge pages make reads a further {pages.gain.ratio:.2f}× as fast."
    return f"{advice} {setting_name(best.chosen.key)} adds {best.gain.ratio:.2f}×."


def _alike_settings(best: Best, ranking: Ranking) -> tuple[int, int] | None:
    """If no setting gains much, and most are about equally fast: the number of those, and of all that were measured."""
    scores = [ranking.score(one.key) for one in ranking.ranked() if ranking.speeds(one.key)]
    gain = best.gain
    if not gain or (gain.improved and gain.ratio >= NOTABLE_RATIO):
        return None
    if len(scores) < _MIN_TO_BE_ALIKE:
        return None
    middle = median(scores)
    near = sum(abs(score - middle) <= math.log(NOTABLE_RATIO) for score in scores)
    return (near, len(scores)) if 2 * near > len(scores) else None


def _remarks(best: Best, on_settings: str, pages: Comparison | None, alike: tuple[int, int] | None) -> list[str]:
    lines = []
    if best.env_gain_just_freed and pages:
        lines.append(
            "Turn on huge pages. In some launches a part of a job's buffers gets memory that was just freed, and huge "
            f"pages read {best.env_gain_just_freed} as fast as that. Against other memory they measured {pages.gain}."
        )
        pages = None
    elif best.env and best.gain and pages:
        is_led_by_setting = best.verdict == "improved" and best.gain.ratio > pages.gain.ratio
        lines.append(f"Turn on huge pages: they measured {pages.gain}." if is_led_by_setting else on_settings)
    if alike:
        near, distinct = alike
        lines.append(
            f"The settings hardly matter: {near} of the {distinct} distinct ones are within 10% of the median speed."
        )
    if best.drive_limit:
        lines.append(describe_limit(best.drive_limit))
    if pages:
        key = pages.keys["baseline"]
        setting = "" if key == Setting.from_key(best.chosen.key).on_libaio.key else f" with {setting_name(key)}"
        if not (best.env and best.gain):
            outcome = "a confirmed gain" if best.env else "no confirmed gain"
            lines.append(f"Huge pages: reads{setting} are {pages.gain} as fast; {outcome}.")
        elif setting:
            lines.append(f"Huge pages were compared{setting}.")
    if best.gds:
        paths = f" Against the bounce path it measured {best.gds.gain}." if best.gds.gain else ""
        lines.append(f"gds_handle's mode: {best.gds.mode} ({best.gds.evidence}).{paths}")
    return lines


def _lasting_remarks(plan: AioPlan, best: Best) -> list[str]:
    if not best.sustained_over_bytes:
        return []
    over = f"{format_size(best.sustained_over_bytes)} of unbroken {plan.workload.streamed_op}s"
    if not plan.limits.job:
        speed = best.sustained_bytes_per_second
        return [f"The stream's speed was {format_speed(speed)} over {over}."] if speed else []
    speeds = {"read": (best.read_bytes_per_second, best.read_interval)}
    speeds["write"] = (best.write_bytes_per_second, best.write_interval)
    shown = " and ".join(f"{op}s at {format_speed(*figures)}" for op, figures in speeds.items() if figures[0])
    mixed = ", with reads between them" if len(plan.workload.weights) > 1 else ""
    if best.may_be_a_burst:
        return [f"It {shown}, perhaps on burst credit. That held over {over}{mixed}."]
    return [f"It {shown}. That held over {over}{mixed}."]


def _table(best: Best) -> Table:
    if best.challenger and best.gain:
        entries = list(zip(side_labels(best), (best.baseline, best.challenger), strict=True))
        caption = f"Medians of {best.pairs} fresh, interleaved pairs, with 95% intervals"
    else:
        has_slowed = best.slowed_after_bytes is not None
        others = (one for one in best.alternatives[:_RUNNERS_UP] if one.key != best.key and not has_slowed)
        entries = [("leader", best.chosen), *(("runner-up", one) for one in others)]
        caption = "Estimates from the search"
    rows = [
        (
            role,
            setting_name(one.key),
            format_speed(one.read_bytes_per_second, one.read_interval),
            format_speed(one.write_bytes_per_second, one.write_interval),
        )
        for role, one in entries
        if one and (one.read_bytes_per_second or one.write_bytes_per_second)
    ]
    caption += f", in passes of {format_size(best.workload['size_bytes'])}"
    if best.on_huge_pages:
        caption += " on huge pages"
    if best.ranks > 1:
        caption += f" on each of {best.ranks} ranks"
    if best.measuring_seconds:
        caption += f". Measured for {format_duration(best.measuring_seconds)}"
        caption += f" and wrote {format_size(best.written_bytes)}"
    return Table(("", "Setting", "Read", "Write"), rows, f"{caption}.")


def _aio_block(best: Best) -> str:
    return json.dumps({"aio": Setting.from_key(best.chosen.key).as_dict()}, indent=2)


def _next_step(plan: AioPlan, best: Best, best_path: Path | None) -> str:
    if best.disqualified:
        return ""
    if best_path is None:
        return _aio_block(best)
    config = Path(getattr(plan.options, "config", None) or "ds_config.json")
    return command_line("nvmebench", "apply", best_path, config)


def _blocks(run: Run[AioPlan], best: Best) -> list[tuple[str, str]]:
    if best.key in best.disqualified:
        return []
    return [
        ("What to run", _next_step(run.plan, best, run.folder / BEST)),
        ("The aio block", _aio_block(best)),
        ("The same setting as a job for fio", fio_job(run, best)),
    ]


def _job(plan: AioPlan) -> str:
    config, model = (getattr(plan.options, name, None) for name in ("config", "model"))
    load = " with ".join(str(given) for given in (config, model) if given) or f"the {plan.workload.name} workload"
    return f"{load}, on {counted(plan.ranks, 'rank')}"


def _drive_speeds(run: Run[AioPlan], best: Best) -> list[DriveSpeed]:
    places = run.places
    where = (few_of(place.host for place in places), few_of(place.path for place in places))
    speeds = {op: getattr(best, f"{op}_bytes_per_second") for op in ("read", "write")}
    return [
        DriveSpeed(*where, best.ranks, op, speed, getattr(best, f"{op}_interval"))
        for op, speed in speeds.items()
        if speed and places
    ]


def _latest(run: Run[AioPlan]) -> list[int]:
    """The numbers of the samples that still count after the drive's last drop."""
    counting = set(map(id, since_last_drop(run.samples)))
    return [number for number, sample in enumerate(run.samples) if id(sample) in counting]


def report(conclusion: Conclusion[Any, Best]) -> Report:
    run, plan, best = conclusion.run, conclusion.run.plan, conclusion.best
    on_settings, alike = verdict_headline(conclusion, setting_name), _alike_settings(best, conclusion.ranking)
    # The trial that decided whether to advise huge pages.
    pages = huge_pages.deciding_trial(run.samples) or huge_pages.read_pages(run.samples, best.chosen.key)
    if best.slowed_after_bytes is not None:  # Both are from before the drop, which may have spared the reads.
        pages, alike = pages if best.env else None, None
    samples = speed_samples(run, setting_columns)
    searched, latest = samples[samples.stage.isin(SEARCH_STAGES)], samples[samples["sample"].isin(_latest(run))]
    settings = cache(partial(settings_frame, conclusion, samples, setting_columns))

    def of_search(section: Callable[..., Section], **options: bool) -> list[Callable[[], Section]]:
        return [lambda: section(plan, best, searched, settings(), **options)] if len(searched) else []

    sections: list[Callable[[], Section]] = [
        *of_search(heat_maps_section),
        partial(lasting_section, run, best, samples),
        partial(confirmation_section, best, latest, SPEED),
        partial(pages_section, best, latest, pages),
        *of_search(factors_section),
        partial(time_section, best, samples),
        partial(ranks_section, run, best),
    ]
    headings = [knob.heading for knob in AXES.values()]
    return Report(
        run=run,
        best=best,
        headline=_headline(best, on_settings, pages),
        tone="improved" if best.env and best.gain and not best.env_gain_just_freed else best.verdict,
        remarks=[*_lasting_remarks(plan, best), *_remarks(best, on_settings, pages, alike)],
        table=_table(best),
        next_step=partial(_next_step, plan, best),
        subject=subject(run, _job(plan)),
        blocks=_blocks(run, best),
        sections=sections,
        listing=lambda: settings_listing(plan, best, settings(), headings, _setting_cells, _setting_tags),
        facts=run_facts(run, workload_fact(plan)),
        further_sections=of_search(heat_maps_section, every_map=True),
        frames=lambda run: {"settings": settings().reset_index(), "ranks": ranks_frame(run)},
        aspects=transfer_aspects(conclusion, setting_name) | pages_aspect(best),
        chosen_name=setting_name(chosen_key(conclusion)),
        chosen_figures=chosen_speeds(best),
        samples_by_role=samples_by_role(conclusion, latest),
        quantity=SPEED,
        drive_speeds=_drive_speeds(run, best),
    )
