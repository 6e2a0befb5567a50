"""`check` fails a config for overwritten parameters exactly where the real DeepSpeed computes wrong results."""

import json
from itertools import product
from pathlib import Path

from nvmebench import check_config
from tests.support import cli
from tests.support.jobs import needs_memlock, write_json, write_model, zero3

# Only the matrices with 600 rows or columns stay gathered.
WIDTHS = [(600, 1024), (600, 1024, 1024, 1024), (600, 1024, 1024, 600)]


def config_for(drive, accumulation, reuse_distance):
    """Without accumulation, it is for inference."""
    zero = {"stage3_param_persistence_threshold": 700_000, "stage3_max_reuse_distance": reuse_distance}
    config = zero3(drive, optimizer={"device": "cpu"} if accumulation else None, zero=zero)
    if not accumulation:
        del config["optimizer"]
    return config | ({"gradient_accumulation_steps": accumulation} if accumulation else {})


@needs_memlock
def test_the_finding_is_given_where_the_losses_are_wrong_and_nowhere_else(drive):
    cases = [(config_for(drive, *how), widths) for *how, widths in product((0, 1, 2), (0, 10**9), WIDTHS)]
    done = cli.python(Path(__file__).with_name("persistent_job.py"), write_json("cases.json", cases))
    assert "RIGHT" in done.stdout, done.stderr[-3000:]
    is_wrong = [not is_right for is_right in json.loads(done.stdout.rpartition("RIGHT")[2])]
    assert any(is_wrong) and not all(is_wrong)

    def fails(config, widths):
        trains = "optimizer" in config
        checked = check_config(config, model=write_model("m.safetensors", widths), ranks=1, inference=not trains)
        return [found.code for found in checked.findings if found.severity == "error"] == ["persistent-overwritten"]

    assert [fails(*case) for case in cases] == is_wrong
    # Here DeepSpeed reads the last matrix again and does not wait for it. About one real launch in nine was wrong.
    assert fails(config_for(drive, 0, 0), (1024, 1024, 1024, 600))
