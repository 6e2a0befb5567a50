"""Reading the logs that ds_nvme_tune leaves, from DeepSpeed 0.15.2 on."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from nvmebench.aio_setting import Setting
from nvmebench.errors import InputError
from nvmebench.files import read_text
from nvmebench.findings import Finding
from nvmebench.search.samples import IMPORT_STAGE, Request, Sample
from nvmebench.units import GIB, counted, format_size, parse_size

_NAME = re.compile(
    r"(read|write)_(single|block)_(sequential|overlap)_ftd([1-9]\d{0,3})_d([1-9]\d{0,8})_bs(\d{1,12}[KMG]?)"
    r"_p([1-9]\d{0,3})\.txt"
)
_SPEED = re.compile(r"E2E (Read|Write) Speed = (\d+(?:\.\d+)?(?:e[-+]?\d+)?) GB/sec")
_SIZE = re.compile(r"of size ([1-9]\d{0,14}) bytes")
# The arguments that ds_io prints are right where the name is not: a config without queue_depth is named d1.
_DEPTH = re.compile(r"\bqueue_depth=([1-9]\d{0,8})\b")
# ds_nvme_tune's default, for a log that does not say.
_DEFAULT_BYTES = 400 * 2**20
_MAX_LISTED = 10


@dataclass(frozen=True)
class Conditions:
    """Logs are only ranked against others with the same conditions."""

    size_bytes: int
    directories: int
    on_gpu: bool
    gds: bool

    def __str__(self) -> str:
        path = " through gds_handle" if self.gds else " from the GPU" if self.on_gpu else ""
        return f"{format_size(self.size_bytes)} on {counted(self.directories, 'drive')}{path}"


@dataclass(frozen=True)
class Log:
    setting: Setting
    op: str
    conditions: Conditions
    bytes_per_second: float

    def sample(self) -> Sample:
        moved = self.conditions.size_bytes * self.conditions.directories
        request = Request(IMPORT_STAGE, self.setting.key, self.op, self.conditions.size_bytes)
        return Sample(request, moved / self.bytes_per_second, moved_bytes=moved, worker="ds_nvme_tune")


def parse_log(name: str, text: str) -> Log:
    named = _NAME.fullmatch(name)
    if not named:
        raise InputError("its name is not one that ds_nvme_tune gives")
    op = named[1]
    speeds = [float(speed) for found, speed in _SPEED.findall(text) if found.lower() == op]
    if not speeds or not 1e-6 < speeds[-1] < 1e5:
        raise InputError("it is empty" if not text.strip() else "it ends without a speed")
    size, depth = _SIZE.search(text), _DEPTH.search(text)
    setting = Setting(
        parse_size(named[6]),
        int(depth[1] if depth else named[5]),
        int(named[7]),
        named[2] == "single",
        named[3] == "overlap",
        "use_gds=True" in text,
    )
    conditions = Conditions(
        int(size[1]) if size else _DEFAULT_BYTES, int(named[4]), "on device cuda" in text, "use_gds=True" in text
    )
    # Their "GB/sec" divides by 1024³.
    return Log(setting, op, conditions, speeds[-1] * GIB)


def log_files(folder: Path) -> list[Path]:
    """In the log folder itself, its read or write half, or the directory that ds_nvme_tune was run in."""
    patterns = (f"{within}{op}_*.txt" for within in ("", "*_logs/", "*_logs/*_logs/") for op in ("read", "write"))
    return sorted(path for pattern in patterns for path in folder.glob(pattern))


def read_logs(folder: Path) -> tuple[list[Log], list[Finding]]:
    """The largest group of comparable logs, and what was set aside."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a directory. Give ds_nvme_tune's log folder, by default _aio_bench_logs.")
    groups: dict[Conditions, list[Log]] = defaultdict(list)
    findings = []
    for path in log_files(folder):
        try:
            log = parse_log(path.name, read_text(path).text)
            groups[log.conditions].append(log)
        except InputError as error:
            findings.append(
                Finding("warning", "skipped log", f"Skipped {path.name}: {str(error).rstrip('.')}.", code="skipped-log")
            )
    if not groups:
        skipped = "".join(f"\n{finding}" for finding in findings[:_MAX_LISTED])
        raise InputError(f"{folder} holds no ds_nvme_tune log with a speed. Give its --log_dir.{skipped}")
    chosen = max(groups, key=lambda conditions: (len(groups[conditions]), conditions.size_bytes))
    for conditions in groups.keys() - {chosen}:
        seen = f"The logs of {chosen} are ranked without {counted(len(groups[conditions]), 'log')} of {conditions}."
        findings.append(
            Finding("warning", "mixed logs", seen, "Import them from a folder of their own.", code="mixed-logs")
        )
    return groups[chosen], findings
