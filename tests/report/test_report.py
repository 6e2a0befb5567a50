import csv
import shlex
import shutil
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner
from markdown_it import MarkdownIt
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text
from playwright.sync_api import sync_playwright

from nvmebench import load_run, write_report
from nvmebench.aio_setting import DEFAULTS, Setting
from nvmebench.cli.commands import cli as command
from nvmebench.commands.parsers import REPORT_FORMATS as FORMATS
from nvmebench.measurements import RankSample
from nvmebench.report.figures import styled
from nvmebench.runs.side_by_side import side_by_side
from nvmebench.units import MIB
from tests.support import cli, drives
from tests.support.released import conclude_stored
from tests.support.runs import place, store_run

KEPT = sorted(path.parent for path in (Path(__file__).parents[2] / "reports").glob("*/plan.json"))
NASTY = '=1+1 <img src=x onerror="document.title=1"> $\\frac$ [b](c) `|*_'
CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)


@pytest.fixture(scope="module")
def outcome():
    return drives.search(drives.Hill(1))


@pytest.fixture
def run(tmp_path, outcome):
    return store_run(tmp_path / "run", outcome)


@pytest.fixture
def nasty(tmp_path, outcome):
    samples = [
        replace(s, ranks=(RankSample(s.seconds, 0), RankSample(s.seconds / 2, 0))) for s in outcome.session.samples
    ]
    samples[9] = replace(samples[9], error=NASTY)
    places = [place(0, NASTY, f"/{NASTY}\x1b\udcff"), place(1, "$a^b$", "/日本語")]
    return store_run(tmp_path / "=cmd|<b>", outcome, places=places, samples=samples)


def test_load_run_gives_every_sample_from_the_folder_or_its_best_json(run, outcome):
    frame = load_run(run / "best.json")
    assert list(frame.bytes_per_second) == [sample.moved_bytes / sample.seconds for sample in outcome.session.samples]
    assert set(frame.intra_op_parallelism) == {1, 2, 4, 8}
    assert frame.equals(load_run(str(run)))


@pytest.mark.slow
def test_the_copy_of_best_json_leads_to_its_run(outcome):
    run = store_run(Path("nvmebench-runs/1"), outcome)
    shutil.copy(run / "best.json", "best.json")
    assert cli.run_json("report", "best.json")["files"] == ["nvmebench-runs/1/report.html"]


@pytest.mark.parametrize("case", ["empty", "one sample", "screening", "one setting", "read only"])
def test_unusual_runs_render_in_every_format(tmp_path, outcome, case):
    grid = [DEFAULTS] if case == "one setting" else drives.GRID
    if case in ("one setting", "read only"):
        outcome = drives.search(drives.Hill(0), settings=grid, workload="read" if case == "read only" else "stream")
    count = {"empty": 0, "one sample": 1, "screening": 40}.get(case)
    result = write_report(
        [store_run(tmp_path / "run", outcome, grid, samples=outcome.session.samples[:count])], formats=FORMATS
    )
    assert "figure" not in {finding.key for finding in result.findings}
    assert result.headline.startswith("Unconfirmed") == (count is not None)
    assert {"report.html", "report.md", "samples.csv"} <= {file.name for file in result.files}


def test_a_baseline_on_gds_outside_the_grid_is_drawn(tmp_path):
    grid = [Setting(MIB, depth, threads) for depth in (8, 128) for threads in (1, 4)]
    baseline = Setting(2 * MIB, 32, 2, use_gds=True)
    outcome = drives.search(drives.Hill(0), settings=grid, baseline=baseline, seconds=3600)
    result = write_report(
        [store_run(tmp_path / "run", outcome, grid, baseline=baseline.key, engine="gds")], formats=["svg"]
    )
    assert "figure" not in {finding.key for finding in result.findings}
    assert {"2M", "32"} <= set(ElementTree.parse("run/map-read-p2.svg").getroot().itertext())


@pytest.mark.parametrize(
    ("broken", "status", "said"),
    [
        ("nvmebench.drive.report.heat_maps_section", 0, "Warning: A figure is missing"),
        ("nvmebench.report.figures.Panel.render", 0, "Warning: A figure is missing"),
        ("nvmebench.report.formats.render_page", 1, "The report could not be drawn"),
    ],
)
def test_a_figure_that_raises_does_not_lose_the_printed_result(monkeypatch, broken, status, said):
    monkeypatch.setattr(broken, lambda *_, **__: 1 / 0)
    for threads in (1, 2):
        Path(f"read_block_overlap_ftd1_d32_bs1M_p{threads}.txt").write_text(f"E2E Read Speed = {threads} GB/sec")
    done = CliRunner().invoke(command, ["import", ".", "--out", "run"])
    assert (done.exit_code, said in done.stderr, "ZeroDivisionError" in done.stderr) == (status, True, True)
    assert "1 MiB × depth 32 × 2 threads leads" in done.stdout
    assert done.stdout.endswith("nvmebench apply run/best.json ds_config.json\n")
    assert Path("run/report.html").exists() == (not status)


def test_figures_are_left_out_when_the_time_budget_has_run_out(run):
    conclusion = conclude_stored(run)
    content = conclusion.report().content(deadline=0)
    assert (content.sections, content.findings[-1].key) == ([], "time budget")
    assert content.headline.startswith("Use ")


@pytest.mark.slow
def test_users_text_stays_text(nasty, run):
    write_report([nasty], out=Path("out"), formats=["svg", "md", "csv"])
    assert "$a^b$" in "".join(ElementTree.parse("out/ranks.svg").getroot().itertext())
    rendered = MarkdownIt().enable("table").render(Path("out/report.md").read_text())
    assert "<img" not in rendered
    assert "<a " not in rendered
    with Path("out/ranks.csv").open(newline="") as file:
        assert next(csv.DictReader(file))["host"] == f"'{NASTY}"
    with Path("out/samples.csv").open(newline="") as file:
        assert not any(cell.startswith("=") for row in csv.reader(file) for cell in row)
    printed = cli.run("report", nasty, "--format", "md").stderr
    assert "[b](c)" in printed
    assert "\x1b" not in printed


def test_a_comparison_says_where_runs_differ(run, tmp_path):
    other = store_run(tmp_path / "array", drives.search(drives.Array(0)))
    result = write_report([run, other], formats=FORMATS)
    assert {finding.key for finding in result.findings if finding.severity == "warning"} >= {"number of ranks"}
    assert "run 1: 1; run 2: 8" in Path("nvmebench-comparison/report.html").read_text()
    assert "measured alike" in write_report([run, run]).headline


@pytest.mark.slow
def test_no_label_is_clipped_or_lies_on_another(nasty):
    assert KEPT
    reports = [conclusion.report() for conclusion in map(conclude_stored, (*KEPT, nasty))]
    contents = [*(report.content() for report in reports), side_by_side(reports)]
    for panel in (panel for content in contents for section in content.sections for panel in section.panels):
        drawn, canvas = [], FigureCanvasAgg(panel.figure)
        with styled(), pytest.MonkeyPatch.context() as patch:
            patch.setattr(Text, "draw", lambda text, _, drawn=drawn: drawn.append(text))
            canvas.draw()
            texts = [text for text in dict.fromkeys(drawn) if text.get_visible() and text.get_text()]
            boxes = [(text.get_text(), text.get_window_extent()) for text in texts]
        for index, (text, box) in enumerate(boxes):
            assert all(panel.figure.bbox.contains(*corner) for corner in box.corners()), (panel.name, text)
            assert not [other for other, there in boxes[:index] if box.overlaps(there)], (panel.name, text)


@pytest.mark.slow
@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
@pytest.mark.parametrize("width", [1280, 360])
def test_in_a_browser_the_page_fetches_nothing_fits_and_sorts(nasty, width):
    (report,) = write_report([nasty]).files
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        page, fetched = browser.new_page(viewport={"width": width, "height": 800}), []
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(report.as_uri())
        assert [url[:5] for url in fetched if not url.startswith("data:")] == ["file:"]
        assert page.evaluate("[...document.images].every(i => i.naturalWidth > 0 && i.src.startsWith('data:'))")
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert NASTY in page.inner_text(".subject")
        assert page.evaluate("[...document.querySelectorAll('pre .word')].every(s => s.getClientRects().length < 2)")
        for summary in page.locator("summary").all():
            summary.click()
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert NASTY in page.inner_text("dl")
        assert page.inner_text("pre >> nth=0") == shlex.join(
            ["nvmebench", "apply", f"{nasty}/best.json", "ds_config.json"]
        )

        def sort_by(heading, column):
            page.click(f"#settings th:has-text('{heading}')")
            return page.locator(f"#settings td:nth-child({column})").all_inner_texts()

        assert list(dict.fromkeys(sort_by("Block", 2))) == ["128 KiB", "512 KiB", "1 MiB", "4 MiB", "8 MiB"]
        assert sort_by("Block", 2)[0] == "8 MiB"
        speeds = sort_by("Write GiB/s", 8)
        measured = [float(speed) for speed in speeds if speed]
        assert measured == sorted(measured)
        assert speeds[0] and not speeds[-1]
