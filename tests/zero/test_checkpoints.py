import pytest
from packaging.version import Version

from nvmebench.commands import doctor
from nvmebench.findings import Finding
from nvmebench.host import toolchain
from nvmebench.zero.checkpoints import checkpoint_findings
from nvmebench.zero.checks.findings import CHECK_CODES
from nvmebench.zero.job import Job
from tests.support.jobs import zero3

LOSES, UNPROVEN, PARAMETERS = "checkpoint-resume-loses-state", "checkpoint-unproven", "checkpoint-parameters-on-nvme"


@pytest.mark.parametrize(
    ("version", "changes", "code", "words"),
    [
        *((version, {}, LOSES, "zero_to_fp32 fails") for version in ("0.18.0", "0.19.5", "0.20.4", "0.20.3+1a2b3c")),
        ("0.20.3", {"optimizer": {"pipeline_read": True}}, LOSES, "silently exports wrong weights"),
        ("0.20.3", {"optimizer": {"pipeline_write": True}}, LOSES, "silently exports wrong weights"),
        ("0.20.3", {"optimizer": {"device": "cpu", "pipeline_read": True}}, PARAMETERS, "frozen"),
        ("0.16.3", {"optimizer": None}, PARAMETERS, "max_in_cpu"),
        ("0.17.6", {}, UNPROVEN, "DeepSpeed 0.17.6 are unproven"),
        ("0.21.0", {"optimizer": {"pipeline_read": True}}, UNPROVEN, "DeepSpeed 0.21.0 are unproven"),
        (None, {}, UNPROVEN, "your DeepSpeed"),
    ],
)
def test_a_job_on_nvme_gets_one_warning_with_the_line_that_mends_it(version, changes, code, words):
    (finding,) = checkpoint_findings(Job(zero3("/nvme", **changes), version and Version(version)))
    assert (finding.severity, finding.code) == ("warning", code) and code in CHECK_CODES
    assert words in finding.seen and "`nvmebench run -- COMMAND`" in finding.fix


@pytest.mark.parametrize("changes", [{"zero": {"stage": 2}}, {"param": None, "optimizer": {"device": "cpu"}}])
def test_a_job_that_swaps_nothing_is_not_warned(changes):
    assert checkpoint_findings(Job(zero3("/nvme", **changes), Version("0.20.4"))) == []


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        ("0.20.3", [("warning", LOSES)]),
        ("0.21.0", [("warning", UNPROVEN)]),
        ("0.18.0", [("warning", LOSES), ("warning", "deepspeed-faults")]),
        ("0.17.6", [("note", UNPROVEN), ("warning", "deepspeed-faults")]),
    ],
)
def test_doctor_never_calls_a_release_with_checkpoint_faults_free_of_faults(monkeypatch, version, expected):
    for module in (doctor, toolchain):
        monkeypatch.setattr(module, "installed_version", lambda _: Version(version))
    monkeypatch.setattr(doctor, "_build_finding", lambda _: Finding("ok", "operator", "Not built in this test."))
    everything = doctor.diagnose()
    findings = [finding for finding in everything if finding.key in ("DeepSpeed", "checkpoints")]
    assert [finding for finding in everything if "nvmebench run" in finding.fix] == everything[:1]
    assert [(finding.severity, finding.code) for finding in findings] == expected
