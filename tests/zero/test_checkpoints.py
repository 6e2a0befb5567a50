import pytest
from packaging.version import Version

from nvmebench.advice import doctor
from nvmebench.findings import Finding
from nvmebench.host import toolchain
from nvmebench.zero.checkpoints import checkpoint_findings
from nvmebench.zero.codes import CHECK_CODES
from nvmebench.zero.job import Job
from tests.support.jobs import zero3

LOSES, FAILS, WRONG = "checkpoint-resume-loses-state", "checkpoint-export-fails", "checkpoint-export-wrong"


@pytest.mark.parametrize(
    ("version", "changes", "codes"),
    [
        ("0.20.3", {}, [LOSES, FAILS]),
        ("0.20.4", {}, [LOSES, FAILS]),
        ("0.20.3+1a2b3c", {}, [LOSES, FAILS]),
        ("0.20.3", {"optimizer": {"pipeline_read": True}}, [LOSES, WRONG]),
        ("0.20.3", {"optimizer": {"pipeline_write": True}}, [LOSES, WRONG]),
        ("0.20.3", {"optimizer": {"device": "cpu", "pipeline_read": True}}, []),
        ("0.20.3", {"optimizer": None}, []),
        ("0.20.3", {"zero": {"stage": 2}}, []),
        ("0.20.2", {}, ["checkpoint-unproven"]),
        ("0.21.0", {"optimizer": {"pipeline_read": True}}, ["checkpoint-unproven"]),
        (None, {}, ["checkpoint-unproven"]),
    ],
)
def test_a_fault_is_claimed_only_for_the_jobs_and_releases_that_showed_it(version, changes, codes):
    findings = list(checkpoint_findings(Job(zero3("/nvme", **changes), version and Version(version))))
    assert [finding.code for finding in findings] == codes
    for finding in findings:
        assert finding.severity == "warning" and finding.code in CHECK_CODES
        assert "verify CONFIG --checkpoint" in finding.fix


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        ("0.20.3", [("warning", LOSES), ("warning", WRONG), ("warning", FAILS)]),
        ("0.21.0", [("ok", "deepspeed-faults"), ("note", "checkpoint-unproven")]),
        ("0.18.0", [("warning", "deepspeed-faults"), ("note", "checkpoint-unproven")]),
    ],
)
def test_doctor_never_calls_a_release_with_checkpoint_faults_free_of_faults(monkeypatch, version, expected):
    for module in (doctor, toolchain):
        monkeypatch.setattr(module, "installed_version", lambda _: Version(version))
    monkeypatch.setattr(doctor, "_build_finding", lambda _: Finding("ok", "operator", "Not built in this test."))
    findings = [finding for finding in doctor.diagnose() if finding.key in ("DeepSpeed", "checkpoints")]
    assert [(finding.severity, finding.code) for finding in findings] == expected
