"""samples.jsonl: every sample, appended as it is measured."""

import json
import math
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from nvmebench.errors import InputError
from nvmebench.runs.migrations import upgrade_sample
from nvmebench.search.samples import Sample
from nvmebench.search.stats import CONFIDENCE
from nvmebench.signals import uninterrupted
from nvmebench.stored import from_document, parse_json, to_document

PENDING = "pending.txt"
_ONLY_OF_LAUNCHES = ("peak_ram_bytes", "peak_gpu_bytes", "parameters", "rank_steps", "checkpoint")
_MAX_COUNT = 2**62
_MIN_SECONDS, _MAX_SECONDS = 1e-9, 1e9


def _plausible(sample: Sample) -> bool:
    request = sample.request
    times = [sample.seconds, *(rank.seconds for rank in sample.ranks)]
    costs = (sample.cpu_seconds, sample.spent_seconds, sample.blocked_seconds or 0.0, sample.resolution)
    counts = (request.size_bytes, request.repeats - 1, sample.written_bytes, sample.moved_bytes, sample.steps)
    is_timed = sample.work > 0 and all(_MIN_SECONDS < seconds < _MAX_SECONDS for seconds in times)
    return (
        all(math.isfinite(cost) and cost >= 0 for cost in costs)
        and all(0 <= count < _MAX_COUNT for count in counts)
        and (is_timed or bool(sample.error))
        and 0 < (request.confidence or CONFIDENCE) < 1
        and (not request.stream or 0 < request.stream.total_seconds < _MAX_SECONDS)
    )


def _fields_in(line: dict[str, Any]) -> dict[str, Any]:
    return {**upgrade_sample(line), "change": json.loads(line.get("notes", {}).get("tuning", "null"))}


def read_journal(path: Path) -> list[Sample]:
    """A last line without its newline was torn by a crash and is dropped. Any earlier damage is refused."""
    try:
        lines = path.read_bytes().split(b"\n")[:-1]
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Restore it, or measure again.") from error
    samples = []
    for number, line in enumerate(lines, 1):
        where = f"{path}, line {number},"
        sample = from_document(Sample, parse_json(line.decode(errors="replace"), where), where, _fields_in)
        if not _plausible(sample):
            raise InputError(f"{where} is damaged: it has an impossible time or size. Restore it, or measure again.")
        samples.append(sample)
    return samples


def _line_of(sample: Sample) -> dict[str, Any]:
    """Without the measurements that this kind of sample does not have. Its change is JSON text in `notes.tuning`."""
    document = to_document(sample)
    if change := document.pop("change"):
        document["notes"]["tuning"] = json.dumps(change)
    for name in ("series", "notes"):
        document[name] = {key: value for key, value in document[name].items() if value or value == 0}
    return {name: value for name, value in document.items() if value or name not in _ONLY_OF_LAUNCHES}


class Journal:
    """Keeps every sample in memory too, so that a run whose folder fills up still ends in a result."""

    def __init__(self, path: Path, recorded: Sequence[Sample] = ()) -> None:
        self.samples = list(recorded)
        self.failure: OSError | None = None
        self.folder, self._path = path.parent, path
        os.truncate(path, path.read_bytes().rfind(b"\n") + 1)
        self._pending = path.with_name(PENDING)

    @property
    def unrecorded_bytes(self) -> int:
        """What a sample that was interrupted may have written."""
        with suppress(OSError, ValueError):
            number, written_bytes = map(int, self._pending.read_text().split())
            return max(0, written_bytes) if number == len(self.samples) else 0
        return 0

    def before_writing(self, written_bytes: int) -> None:
        # In place, and always of one length: ext4 would flush a file that is truncated and written again.
        with suppress(OSError), open(os.open(self._pending, os.O_WRONLY | os.O_CREAT, 0o666), "w") as stream:
            stream.write(f"{len(self.samples):20} {written_bytes:20}\n")

    def close(self) -> None:
        """The run has ended, and nothing is left unrecorded."""
        with suppress(OSError):
            self._pending.unlink()

    @uninterrupted()  # Otherwise Ctrl-C could leave a sample that is counted but not stored.
    def append(self, sample: Sample) -> None:
        self.samples.append(sample)
        if self.failure is None:
            try:
                with self._path.open("ab") as stream:
                    stream.write(json.dumps(_line_of(sample), separators=(",", ":")).encode() + b"\n")
            except OSError as error:
                self.failure = error
