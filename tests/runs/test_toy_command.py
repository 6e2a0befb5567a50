"""A whole command in one file. It gets flags, a journal, budgets, resuming and a report from what commands share."""

import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import click
import pytest
from click.testing import CliRunner

import nvmebench
from nvmebench.cli.commands import show_run
from nvmebench.cli.output import Output
from nvmebench.cli.parsing import command_of
from nvmebench.commands.kinds import KINDS
from nvmebench.errors import InputError, Interrupted
from nvmebench.flags import BudgetedOptions, Flag, with_keywords
from nvmebench.report.content import Table
from nvmebench.runs import report as parts
from nvmebench.runs.active import start_run
from nvmebench.runs.plan import Plan
from nvmebench.runs.run import Kind, decide
from nvmebench.search.budget import Budget, BudgetSpent, CostModel
from nvmebench.search.candidates import Candidate
from nvmebench.search.confirm import Pairing, confirm, confirmation_reserve
from nvmebench.search.grid import search_all
from nvmebench.search.race import Race
from nvmebench.search.ranking import rank
from nvmebench.search.samples import Sample, SampleSize
from nvmebench.search.session import Sampler
from nvmebench.units import parse_count
from tests.support.cli import samples_in

RUN = Path("run")
BYTES_A_STEP = 1000


class ToyOptions(BudgetedOptions):
    most_buffers: Annotated[int, Flag(parse_count, "The largest count to try.", "N")] = 6


@dataclass(frozen=True, kw_only=True)
class ToyPlan(Plan):
    options: ToyOptions


class ToyCosts(CostModel):
    def written_bytes(self, request):
        return BYTES_A_STEP


class ToySampler(Sampler):
    """A step takes 1 s with four buffers, and 0.25 s more for each that is missing or too many."""

    stop_after = None

    def __init__(self):
        self.noise, self.count = random.Random(0), 0

    def sample(self, request, expected_seconds, left):
        self.count += 1
        if self.count == self.stop_after:
            raise KeyboardInterrupt
        seconds = (1 + 0.25 * abs(int(request.key) - 4)) * self.noise.lognormvariate(0, 0.01)
        return Sample(request, seconds, steps=1, spent_seconds=seconds, written_bytes=BYTES_A_STEP)


def candidates(plan):
    return [Candidate(str(count), factors=(count,)) for count in range(1, plan.options.most_buffers + 1)]


def report(conclusion):
    run, best, samples = conclusion.run, conclusion.best, parts.step_samples(conclusion.run)
    steps = {key: parts.median_step(conclusion, samples, key) for key in (run.plan.baseline, best.key)}
    return parts.Report(
        run=run,
        best=best,
        headline=parts.verdict_headline(conclusion, str),
        tone=best.verdict,
        table=Table(("Buffers", "Step"), list(steps.items())),
        subject=parts.subject(run, "a toy"),
        sections=[lambda: parts.confirmation_section(best, samples, parts.STEP_TIME)],
        facts=parts.run_facts(run),
        aspects=parts.run_aspects(conclusion, str),
        chosen_name=best.key,
        chosen_figures={"Step": steps[best.key]},
        samples_by_role=parts.samples_by_role(conclusion, samples),
    )


TOY = Kind(
    name="toy",
    plan_type=ToyPlan,
    could_have_taken=lambda plan, sample: sample.request.op == "step",
    conclude=lambda run: decide(run, candidates(run.plan)),
    report=f"{__name__}:report",
    default_budget=lambda plan: Budget(3600, 1000 * BYTES_A_STEP),
)


def toy(options, observer):
    with start_run(TOY, options, observer) as run:
        plan = run.resumed.plan if run.resumed else ToyPlan(**run.plan_fields(options), baseline="2")
        run.begin(plan)
        search_all(run.session(ToySampler(), ToyCosts()), candidates(plan), plan.baseline, Pairing(SampleSize()))
        return run.publish()


run_toy = with_keywords("run_toy", toy, ToyOptions)


@pytest.fixture(autouse=True)
def known_kind(monkeypatch):
    monkeypatch.setitem(KINDS, TOY.name, TOY)


def test_its_one_option_is_a_flag_is_stored_and_cannot_change_on_resuming():
    group = click.Group()
    command_of(group, "toy", ToyOptions)(lambda options, output: show_run(output, toy(options, output)))

    def typed(line):
        return CliRunner().invoke(group, ["toy", *line.split()])

    assert "--most-buffers N" in typed("--help").stdout and "[default: 6]" in typed("--help").stdout
    assert "Invalid value for '--most-buffers'" in typed("--most-buffers many").stderr
    assert "Use 3: " in typed("--most-buffers 3 --out run --allow-busy").stdout
    plan = json.loads((RUN / "plan.json").read_text())
    assert (plan["command"], plan["options"]["most_buffers"]) == (["toy", "--most-buffers", "3"], 3)
    assert "different --most-buffers. It had: 3. Now: 4" in typed("--resume run --most-buffers 4").stderr
    assert typed("--resume run --most-buffers 3").exit_code == typed("--resume run").exit_code == 0


def test_it_gets_a_verdict_a_journal_and_a_report(capsys):
    result = run_toy(out=RUN)
    best = json.loads((RUN / "best.json").read_text())
    assert (best["kind"], best["verdict"], best["key"], best["pairs"]) == ("toy", "improved", "4", 24)
    assert best["gain"]["ratio"] == pytest.approx(1.5, rel=0.02)
    assert len(samples_in(RUN)) == 1 + 3 * 6 + 2 * 24
    page = result.report_path.read_text()
    assert "Use 4: it is 1.5" in page
    assert page.count("<img") == 1

    assert show_run(Output(as_json=False), result) == 0
    assert "2        1.5 s\n4        1 s\n" in capsys.readouterr().out
    assert set(nvmebench.load_run(RUN).setting) == set("123456")
    files = nvmebench.write_report([RUN, RUN], out="both", formats=["md", "csv", "svg"]).files
    assert {file.name for file in files} == {"report.md", "samples.csv", "ranks.csv", "comparison.svg"}


@pytest.mark.parametrize("budget", [{"time_budget": 45}, {"write_budget": 25 * BYTES_A_STEP}])
def test_it_keeps_a_budget_and_still_ends_in_a_verdict(budget):
    best = run_toy(out=RUN, **budget).best
    assert best.measuring_seconds <= budget.get("time_budget", 3600)
    assert best.written_bytes <= budget.get("write_budget", 67 * BYTES_A_STEP)
    assert (best.verdict, best.key) == ("improved", "4")
    assert 5 <= best.pairs < 24


def test_a_budget_too_small_for_a_verdict_is_refused_and_the_samples_are_kept():
    with pytest.raises(BudgetSpent, match=r"too small for a verdict(.|\n)*run keeps 1 sample"):
        run_toy(out=RUN, write_budget=8 * BYTES_A_STEP)


@pytest.mark.parametrize("stop_after", [2, 10, 21, 40])
def test_it_resumes_where_it_was_stopped(monkeypatch, stop_after):
    with monkeypatch.context() as patch:
        patch.setattr(ToySampler, "stop_after", stop_after)
        with pytest.raises(Interrupted, match="nvmebench toy --resume run"):
            run_toy(out=RUN)
    before = samples_in(RUN)
    assert json.loads((RUN / "best.json").read_text())["verdict"] == "unconfirmed"
    with pytest.raises(InputError, match="different time budget"):
        run_toy(resume=RUN, time_budget=60)

    best = run_toy(resume=RUN).best
    assert (best.verdict, best.key) == ("improved", "4")
    assert samples_in(RUN)[: len(before)] == before
    assert len(samples_in(RUN)) in (67, 68)  # A pair that was split is taken again.


def test_the_race_also_works_on_seconds_a_step(monkeypatch):
    def search(session, candidates, baseline, pairing):
        session.take(pairing.size.request("calibrate", "2", "step"))
        reserve = confirmation_reserve(session, pairing, "2", session.left)
        Race(session, pairing.size, candidates, baseline="2", reference="2", reserve=reserve).run()
        leader = rank(candidates, session.weights, session.samples).challenger("2")
        confirm(session, "2", lambda: leader, lambda _: pairing)

    monkeypatch.setitem(globals(), "search_all", search)
    assert run_toy(out=RUN).best.key == "4"
    assert "race" in {sample["request"]["stage"] for sample in samples_in(RUN)}
