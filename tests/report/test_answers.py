"""What a report leads with, what a comparison keeps, and the figures for Prometheus."""

import itertools
import json
from pathlib import Path

import pytest
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

from nvmebench import write_report
from nvmebench.aio_setting import Setting
from nvmebench.cli.commands import cli as command
from nvmebench.findings import Finding
from nvmebench.units import GIB, KIB, MIB
from tests.support import drives
from tests.support.released import conclude_stored
from tests.support.runs import HEALTH, place, store_recheck, store_run

BUSY = Finding("warning", "busy", "The drive is busy.", code="busy")
FEW = [Setting(block, depth) for block in (512 * KIB, MIB, 2 * MIB) for depth in (2, 8)]


def sweep(name, top=2 * GIB, gain=1, kind=drives.Drive, grid=FEW, **changes):
    drive = type("Own", (kind,), {"top": top, "huge_pages_gain": gain})(0, noise=0.02)
    return store_run(Path(name), drives.search(drive, settings=grid, huge_pages=True), grid, **changes)


def content_of(run):
    conclusion = conclude_stored(run)
    return conclusion.report().content()


def test_huge_pages_lead_where_they_are_the_gain_and_the_map_is_shown_even_if_settings_are_equal():
    content = content_of(sweep("run", gain=1.8))
    assert content.headline.startswith(
        ("Turn on huge pages: they make reads 1.7", "Turn on huge pages: they make reads 1.8")
    )
    assert "The settings hardly matter: 6 of the 6" in content.remarks[2]
    assert [section.title for section in content.sections if not section.folded] == [
        "Block size and queue depth",
        "The speed that lasts",
        "Baseline against challenger",
        "Pages",
    ]
    assert {fact.name: fact.text for fact in content.subject} == {
        "Host": "node",
        "Drive": "/mnt/nvme (ext4 on nvme0n1)",
        "Date": "2026-01-01 00:00 UTC",
        "Job": "the stream workload, on 1 rank",
    }


@pytest.mark.slow
def test_a_map_is_shown_only_where_it_is_full_and_has_only_figures_and_words():
    run = sweep("run", kind=drives.Hill, grid=drives.GRID)
    (maps,) = (section for section in content_of(run).sections if section.title == "Block size and queue depth")
    assert not maps.folded and 1 <= len(maps.panels) <= 4
    for panel in maps.panels:
        texts = [text.get_text() for text in panel.figure.axes[0].texts]
        assert len(texts) >= 12
        assert all(
            text.removesuffix("chosen").removesuffix("baseline").strip().replace(".", "").isdecimal() for text in texts
        )
    assert sum(file.name.startswith("map-") for file in write_report([run], formats=["svg"]).files) == 8


@pytest.mark.slow
def test_the_page_of_a_huge_grid_is_bounded_and_lists_the_baseline():
    grid = [Setting(block * 4096, depth) for block, depth in itertools.product(range(1, 301), range(1, 41))]
    run = store_run(Path("run"), drives.search(drives.Hill(0), settings=grid[::60]), grid)
    page, _, table, _ = write_report([run], formats=["html", "csv"]).files
    assert page.stat().st_size < 1.5 * MIB
    assert "11,500 further rows" in page.read_text() and "baseline, " in page.read_text()
    assert len(table.read_text().splitlines()) == 1 + 12_000


def test_a_comparison_keeps_warnings_and_speeds_and_shows_one_drive_over_time():
    old = sweep("old", 2.9 * GIB)
    new = sweep("new", 1.2 * GIB, created="2026-03-01T10:00:00+00:00", places=[place(findings=(BUSY,))])
    between = store_recheck(Path("between"), old, [1])
    elsewhere = sweep("elsewhere", places=[place(host="other")])
    printed = json.loads(
        CliRunner().invoke(command, ["report", *map(str, (new, old, between, elsewhere)), "--json"]).stdout
    )
    assert [run["read_bytes_per_second"] / GIB for run in printed["runs"]] == pytest.approx(
        [1.2, 2.9, 2.9, 2], rel=0.03
    )
    assert "In run 1: The drive is busy." in [finding["seen"] for finding in printed["findings"]]
    assert printed["headline"].startswith("On node:/mnt/nvme, reads went from 2.") and " to 1." in printed["headline"]
    files = write_report([new, old, between, elsewhere], formats=["svg", "md"]).files
    assert [file.name for file in files if "trend" in file.name] == ["trend-1.svg"]
    assert "run with warnings" in files[0].read_text()
    assert "Take the speeds of run 1 with care" in files[-1].read_text()


def test_prometheus_gets_each_hosts_latest_figures_once():
    run, odd = sweep("sweep"), '/a"b\\c\n\udcff'
    places = [place(0, "node", health=(HEALTH,)), place(1, "bad", odd)]
    early = store_recheck(Path("early"), run, [1, 1], places=places)
    late = store_recheck(Path("late"), run, [1, 0.5], places=places, created="2026-03-01T00:00:00+00:00")
    (file,) = write_report([late, run, early], formats=["prom"], out="textfiles").files
    found = [sample for family in text_string_to_metric_families(file.read_text()) for sample in family.samples]

    def values(name, **labels):
        own = (one for one in found if one.name == f"nvmebench_{name}" and labels.items() <= one.labels.items())
        return {one.labels["host"]: one.value for one in own}

    assert len({(one.name, *one.labels.items()) for one in found}) == len(found)
    assert values("slower") == values("lagging") == {"node": 0, "bad": 1}
    assert [
        one.labels["verdict"] for one in found if one.name == "nvmebench_verdict" and one.labels["host"] == "bad"
    ] == ["slower"]
    assert values("speed_bytes_per_second", kind="recheck", op="read") == pytest.approx(
        {"node": 2 * GIB, "bad": GIB}, rel=0.04
    )
    assert values("disk_used_ratio") == {"node": 0.1}
    assert values("run_timestamp_seconds", kind="recheck") == {"node": 1772323200}
    assert '/a"b\\c\n?' in {one.labels["path"] for one in found}
