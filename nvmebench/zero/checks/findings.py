"""Making the findings of `check`: the code of each kind, and what a placeholder does to an error."""

import json
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from nvmebench.change import Change, Changes
from nvmebench.findings import Finding
from nvmebench.zero.job import Job

# A code that has been released is never renamed, since users name it in their CI. docs/findings.md explains each.
CHECK_CODES = (
    "accelerate-conflict", "accelerate-distributed-type", "accelerate-ignored-key", "accelerate-inline-config",
    "accelerate-no-zero", "accelerate-path-dropped", "accelerate-precision", "accelerate-unknown-key",
    "accelerate-unquoted-no", "aio-cannot-run", "aio-float", "aio-misplaced", "aio-slots", "aio-threads-ignored",
    "aio-unknown-key", "aio-value", "auto-default", "auto-unfilled", "batch-size", "batch-size-missing",
    "best-mismatch", "checkpoint-export-fails", "checkpoint-export-wrong", "checkpoint-parameters-on-nvme",
    "checkpoint-resume-loses-state", "checkpoint-save-crashes", "checkpoint-unproven", "completed-at-run-time",
    "config-followed", "config-path-not-expanded", "conflicting-features", "conflicting-values", "cufile",
    "deprecated-offload-key", "drive-cloud-volume", "drive-fabric", "drive-in-memory", "drive-life", "drive-loop",
    "drive-network", "drive-not-found", "drive-not-nvme", "drive-overlay", "drive-slow-link", "drive-spinning",
    "file-encoding", "file-has-placeholders", "file-is-yaml", "file-not-strict-json", "gds-driver", "gds-unused", "gpu",
    "gpu-memory", "gpu-memory-unsure", "group-size", "health-unread", "health-warning", "hpz-with-nvme",
    "inference-assumed", "job-from-launcher", "key-missing", "key-twice", "lightning-accumulation",
    "lightning-ignored-argument", "lightning-offload-off", "memlock", "model-assumption", "model-guessed",
    "no-nvme-offload", "not-a-mapping", "null-value", "nvme-needless", "optimizer-buffer-count", "parallelism-changes",
    "param-buffer-count", "param-buffer-count-unsure", "param-buffer-oversized", "param-buffer-size", "path-absent",
    "path-encoding", "path-list", "path-missing", "path-not-expanded", "path-not-writable", "path-several",
    "persistent-overwritten", "quantized-model", "quantized-model-unsure", "ram", "ram-unsure", "ranks-inferred",
    "rejected-key", "rejected-value", "removed-feature", "requires-run", "sector-size", "sector-size-unsure",
    "stage-not-3", "swap-space", "swift-preset", "trainer-mismatch", "variable-not-expanded", "yaml-number-as-text",
    "zero-unknown-key", "zero-value",
)  # fmt: skip
# YAML 1.1, which Hydra reads, takes these words for booleans.
YAML_SWITCHES = ("yes", "no", "on", "off")
_MAX_SHOWN_CHARACTERS = 60


def error(key: str, seen: str, fix: str, repair: Changes | None = None, *, code: str) -> Finding:
    return Finding("error", str(key), seen, fix, code, Change(repair) if repair else None)


def warning(key: str, seen: str, fix: str, repair: Changes | None = None, *, code: str) -> Finding:
    return replace(error(key, seen, fix, repair, code=code), severity="warning")


def shown(value: Any) -> str:
    """As JSON spells it. A caller's dict may hold any object."""
    text = json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)
    return text if len(text) <= _MAX_SHOWN_CHARACTERS else f"{text[:_MAX_SHOWN_CHARACTERS]}..."


def unless_unknown(finding: Finding, job: Job, inputs: Iterable[str]) -> Finding:
    """An error becomes a warning if it was computed with a default in the place of a placeholder."""
    unknown = [key for key in inputs if job.is_unknown(key)]
    if not unknown or finding.severity != "error":
        return finding
    return replace(
        finding, severity="warning", seen=f"{finding.seen} That depends on {', '.join(unknown)}, not known here."
    )
