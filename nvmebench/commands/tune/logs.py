"""Reading the logs that ds_nvme_tune leaves, from DeepSpeed 0.15.2 on, and those of the scripts that sweep ds_io."""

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

# ds_nvme_tune writes ftd and p, and the scripts around ds_io write t and p. That of DeepSpeedExamples has no prefix.
_NAME = re.compile(
    r"(?:(?P<op>read|write)_(?:\w+_)?)?(?P<submit>single|block)_(?P<events>sequential|overlap)_"
    r"(?:ftd(?P<ftd>[1-9]\d{0,3})|t(?P<t>[1-9]\d{0,3})_p(?P<p>[1-9]\d{0,3}))_d(?P<depth>[1-9]\d{0,8})"
    r"_bs(?P<block>\d{1,12}[KMG]?)(?(ftd)_p(?P<threads>[1-9]\d{0,3}))\.txt"
)
_SPEED = re.compile(r"E2E (Read|Write) Speed = (\d+(?:\.\d+)?(?:e[-+]?\d+)?) GB/sec")
_SIZE = re.compile(r"of size ([1-9]\d{0,14}) bytes")
# The arguments that ds_io prints are right where the name is not: a config without queue_depth is named d1.
_DEPTH = re.compile(r"\bqueue_depth=([1-9]\d{0,8})\b")
_THREADS = re.compile(r"\bio_parallel=(None|[1-9]\d{0,3})\b")
# Before ds_io had folders, its argument for the processes was `threads`.
_RANKS = re.compile(r"(?:\bConfiguring |[ (]threads=)([1-9]\d{0,3})\b")
_ENGINE = re.compile(r"\bengine='(\w+)'")
# ds_nvme_tune's default, for a log that does not say.
_DEFAULT_BYTES = 400 * 2**20
_MAX_LISTED = 10


@dataclass(frozen=True)
class Conditions:
    """Logs are only ranked against others with the same conditions."""

    size_bytes: int
    # The processes that moved so many bytes each.
    ranks: int
    on_gpu: bool
    gds: bool

    def __str__(self) -> str:
        path = " through gds_handle" if self.gds else " from the GPU" if self.on_gpu else ""
        return f"{format_size(self.size_bytes)} on {counted(self.ranks, 'rank')}{path}"


@dataclass(frozen=True)
class Log:
    setting: Setting
    op: str
    conditions: Conditions
    bytes_per_second: float

    def sample(self) -> Sample:
        moved = self.conditions.size_bytes * self.conditions.ranks
        request = Request(IMPORT_STAGE, self.setting.key, self.op, self.conditions.size_bytes)
        return Sample(request, moved / self.bytes_per_second, moved_bytes=moved, worker="ds_nvme_tune")


def _threads_and_ranks(named: re.Match[str], text: str) -> tuple[int, int]:
    """Among DeepSpeed's own scripts, t is the threads in some and the processes in others, and some pass on neither."""
    if named["ftd"]:
        return int(named["threads"]), int(named["ftd"])
    threads, ranks = _THREADS.search(text), _RANKS.search(text)
    if threads and ranks:
        return 1 if threads[1] == "None" else int(threads[1]), int(ranks[1])
    if named["op"] and named["t"] != named["p"]:
        raise InputError("it lacks ds_io's arguments, and its name does not tell the threads from the processes")
    return int(named["t"]), int(named["p"])


def parse_log(name: str, text: str) -> Log:
    named = _NAME.fullmatch(name)
    if not named:
        raise InputError("its name is not one that ds_nvme_tune or a sweep of ds_io gives")
    speeds = [(op.lower(), float(speed)) for op, speed in _SPEED.findall(text) if named["op"] in (None, op.lower())]
    if not speeds or not 1e-6 < speeds[-1][1] < 1e5:
        raise InputError("it is empty" if not text.strip() else "it ends without a speed")
    engine = _ENGINE.search(text)
    if engine[1] != "aio_handle" if engine else " handle=False" in text:
        raise InputError("it did not measure aio_handle, which is what a job swaps through")
    (op, speed), (threads, ranks) = speeds[-1], _threads_and_ranks(named, text)
    size, depth, gds = _SIZE.search(text), _DEPTH.search(text), "use_gds=True" in text
    setting = Setting(
        parse_size(named["block"]),
        int(depth[1] if depth else named["depth"]),
        threads,
        named["submit"] == "single",
        named["events"] == "overlap",
        gds,
    )
    conditions = Conditions(int(size[1]) if size else _DEFAULT_BYTES, ranks, "on device cuda" in text, gds)
    # Their "GB/sec" divides by 1024³.
    return Log(setting, op, conditions, speed * GIB)


def log_files(folder: Path) -> list[Path]:
    """In the log folder itself, in its halves for reads and writes, or below where ds_nvme_tune was run."""
    folders = ("", "*read*/", "*write*/", "*_logs/", "*_logs/*_logs/")
    names = ("read_*.txt", "write_*.txt", "single_*_bs*.txt", "block_*_bs*.txt")
    return sorted({path for within in folders for name in names for path in folder.glob(within + name)})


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
        raise InputError(f"{folder} holds no ds_nvme_tune log or ds_io log with a speed. Give their folder.{skipped}")
    chosen = max(groups, key=lambda conditions: (len(groups[conditions]), conditions.size_bytes))
    for conditions in (other for other in groups if other != chosen):
        seen = f"The logs of {chosen} are ranked without {counted(len(groups[conditions]), 'log')} of {conditions}."
        findings.append(
            Finding("warning", "mixed logs", seen, "Import them from a folder of their own.", code="mixed-logs")
        )
    return groups[chosen], findings
