"""The code of each kind of finding that `check` can give. docs/findings.md says what they mean."""

# A code that has been released is never renamed, since users name it in their CI.
CHECK_CODES = (
    "accelerate-conflict", "accelerate-distributed-type", "accelerate-ignored-key", "accelerate-inline-config",
    "accelerate-no-zero", "accelerate-path-dropped", "accelerate-precision", "accelerate-unknown-key",
    "accelerate-unquoted-no", "aio-cannot-run", "aio-float", "aio-misplaced", "aio-slots", "aio-threads-ignored",
    "aio-unknown-key", "aio-value", "auto-default", "auto-unfilled", "batch-size", "batch-size-missing",
    "best-mismatch", "checkpoint-export-fails", "checkpoint-export-wrong", "checkpoint-parameters-on-nvme",
    "checkpoint-resume-loses-state", "checkpoint-save-crashes", "checkpoint-unproven", "completed-at-run-time",
    "config-followed", "config-path-not-expanded", "conflicting-values", "cufile", "deprecated-offload-key",
    "drive-cloud-volume", "drive-fabric", "drive-in-memory", "drive-life", "drive-loop", "drive-network",
    "drive-not-found", "drive-not-nvme", "drive-overlay", "drive-slow-link", "drive-spinning", "file-encoding",
    "file-has-placeholders", "file-is-yaml", "file-not-strict-json", "gds-driver", "gds-unused", "gpu", "group-size",
    "health-unread", "health-warning", "hpz-with-nvme", "inference-assumed", "job-from-launcher", "key-missing",
    "key-twice", "lightning-accumulation", "lightning-ignored-argument", "lightning-offload-off", "memlock",
    "model-assumption", "model-guessed", "no-nvme-offload", "not-a-mapping", "null-value", "optimizer-buffer-count",
    "parallelism-changes", "param-buffer-count", "param-buffer-count-unsure", "param-buffer-oversized",
    "param-buffer-size", "path-absent", "path-encoding", "path-list", "path-missing", "path-not-expanded",
    "path-not-writable", "path-several", "persistent-overwritten", "ram", "ram-unsure", "ranks-inferred",
    "rejected-key", "rejected-value", "removed-feature", "requires-run", "sector-size", "sector-size-unsure",
    "stage-not-3", "swap-space", "swift-preset", "trainer-mismatch", "variable-not-expanded", "yaml-number-as-text",
    "zero-unknown-key", "zero-value",
)  # fmt: skip
