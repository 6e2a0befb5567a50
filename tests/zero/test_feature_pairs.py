"""`check` against real DeepSpeed on combinations of features. benchmarks.feature_pairs tries thousands."""

import pytest

from benchmarks.feature_pairs import config_of, outcomes_of
from nvmebench import check_config
from nvmebench.findings import errors_in
from tests.support.jobs import needs_memlock

# A placement, named stage/optimizer/parameters, and then features. Each row has a case beside its nearest opposite.
CASES = """
3/cpu/-, Muon | 3/cpu/-, Muon unscattered | 2/cpu/-, Muon | 3/-/-, Muon unscattered, quantized gradients
3/nvme/-, bf16 states | 3/cpu/-, bf16 states | 3/-/-, bf16 states | 3/-/-, bf16 masters
3/nvme/-, fp16 masters | 2/cpu/-, fp16 masters | 2/-/-, fp16 masters | 2/cpu/-, fp16 masters, torch_adam
3/nvme/-, SuperOffload | 3/cpu/nvme, SuperOffload | 3/cpu/-, SuperOffload | 3/cpu/-, Lion, SuperOffload
2/cpu/-, ZenFlow | 2/-/-, ZenFlow | 3/cpu/-, ZenFlow | 3/nvme/-, ZenFlow | 2/cpu/-, ZenFlow, unscattered
3/cpu/-, Reflow | 3/cpu/-, Reflow, bfloat16 autocast | 3/cpu/-, Reflow, fp32 accumulation | 3/cpu/-, Adagrad, Reflow
3/cpu/-, ratio | 3/cpu/-, ratio, torch_adam | 3/cpu/-, ratio, no bias correction
0/-/-, SGD | 1/-/-, SGD | 1/-/-, untested SGD | 0/-/-, static fp16, Lamb | 0/-/-, fp16, Lamb
1/-/-, no bias correction | 1/-/-, no bias correction, torch_adam | 1/-/-, 16-bit moments | 1/-/-, 16-bit moments, Lion
0/-/-, fp32 accumulation | 0/-/-, bf16 accumulation | 1/-/-, fp32 accumulation | 1/-/-, fp16, bf16 param_dtype
0/-/-, float16 autocast | 0/-/-, float16 autocast, fp32 | 2/cpu/-, bfloat16 autocast
1/-/-, prescaled | 2/cpu/-, prescaled | 2/cpu/-, prescaled, summed | 3/-/-, prescaled, unscattered | 3/-/-, summed
1/-/-, no gradient norm | 1/-/-, no norm with clipping | 2/cpu/-, no gradient norm
1/-/-, odd allgather bucket | 3/-/-, odd allgather bucket | 1/-/-, legacy_stage1 | 0/-/-, legacy_stage1
3/nvme/nvme, pipeline_read, pipeline_write | 3/nvme/nvme, fast_init, accumulation | 3/nvme/nvme, fp16, clipping
"""


@needs_memlock
def test_features_get_an_error_exactly_if_deepspeed_fails_on_them(drive):
    cases = [tuple(case.strip().split(", ")) for row in CASES.strip().splitlines() for case in row.split("|")]
    outcomes = outcomes_of(cases, drive / "outcomes.jsonl")
    assert [each for each in outcomes if each.disagrees or each.is_undecided] == []
    assert 15 < sum(bool(each.failure) for each in outcomes) < len(cases) - 15


def test_the_fix_for_muon_is_the_config_that_trains():
    fixed = check_config(config_of(("3/cpu/-", "Muon")), fix=True, ranks=1).fixed_config
    assert fixed == config_of(("3/cpu/-", "Muon unscattered"))


@pytest.mark.parametrize("key", ["stage", "device"])
def test_a_conflict_is_no_error_where_the_launcher_decides_the_stage_or_the_device(key):
    config = config_of(("3/-/-", "bf16 masters", "unpinned"))
    zero = config["zero_optimization"]
    (zero if key == "stage" else zero["offload_optimizer"])[key] = "auto"
    findings = check_config(config, ranks=1).findings
    assert not errors_in(findings) and "conflicting-features" in {finding.code for finding in findings}
