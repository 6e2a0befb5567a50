"""The rules for keys and values, against DeepSpeed's own validator."""

import json
import re
from pathlib import Path

import pytest

from nvmebench import check_config
from nvmebench.config.launchers.found import Launch
from nvmebench.findings import errors_in
from nvmebench.zero.aio import target_version
from nvmebench.zero.checks import config_findings
from nvmebench.zero.checks.findings import CHECK_CODES
from nvmebench.zero.checks.launchers import rank_findings
from nvmebench.zero.job import Job
from tests.support import cli
from tests.support.jobs import WIDTHS, needs_memlock, try_training, write_json, zero3

ROOT = Path(__file__).parents[2]
PLAIN = Launch(frameworks=("DeepSpeed",))
# DeepSpeed's validator lets these through, and the job fails later.
LATER = {"conflicting-features", "hpz-with-nvme", "path-missing", "path-list", "stage-not-3"}


def errors(config):
    job = Job(config, target_version(), PLAIN)
    return errors_in([*config_findings(job), *rank_findings(job)])


def codes(config, **options):
    return [finding.code for finding in errors_in(check_config(config, **options).findings)]


@pytest.mark.slow
def test_generated_configs_get_an_error_exactly_if_the_validator_rejects_them():
    write_json("base.json", zero3("/nvme"))
    done = cli.python(Path(__file__).with_name("validate_generated.py"), "base.json", 0, 4000)
    assert not done.returncode, done.stderr
    cases, wrong = json.loads(Path("cases.json").read_text()), []
    for case in cases:
        found = errors(case["config"])
        if not found if case["refusal"] else any(finding.code not in LATER for finding in found):
            wrong.append((case["changes"], case["refusal"], list(map(str, found))))
    assert not wrong, "\n".join(map(str, wrong))
    assert 1000 < sum(bool(case["refusal"]) for case in cases) < 3000


@needs_memlock
def test_hpz_with_parameters_on_nvme_really_crashes(drive):
    config = zero3(drive, zero={"zero_hpz_partition_size": 2})
    assert codes(config, ranks=2) == ["hpz-with-nvme"]
    assert try_training(write_json("c.json", config), WIDTHS[:3], ranks=2)[0] is None


def test_an_auto_that_nothing_fills_in_is_an_error():
    assert codes(zero3(".", zero={"sub_group_size": "auto"}, gradient_clipping="auto")) == ["auto-unfilled"]
    assert codes(zero3(".", zero={"reduce_bucket_size": "auto"}, gradient_clipping="auto")) == []


@pytest.mark.parametrize(("total", "expected"), [(4, []), (16, ["batch-size"])])
def test_ranks_that_share_a_sequence_count_as_one(total, expected):
    config = zero3(".", train_batch_size=total, gradient_accumulation_steps=1, sequence_parallel_size=4)
    assert codes(config, ranks=8, ram="1T") == expected


def test_every_code_of_check_is_listed_and_explained():
    assert sorted(re.findall(r"(?m)^\| `(.*?)`", (ROOT / "docs/findings.md").read_text())) == list(CHECK_CODES)
    sources = [
        *(ROOT / "nvmebench/zero").rglob("*.py"),
        ROOT / "nvmebench/commands/check.py",
        ROOT / "nvmebench/commands/estimate_summary.py",
    ]
    used = {code for path in sources for code in re.findall(r'code="([\w-]+)"', path.read_text())}
    assert used <= set(CHECK_CODES)
