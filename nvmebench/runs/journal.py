"""samples.jsonl: every sample, appended as it is measured, and played back when a run resumes."""

import json
import math
import os
from collections import defaultdict, deque
from collections.abc import Sequence
from pathlib import Path

from nvmebench.errors import InputError
from nvmebench.runs.stored import from_document, parse_json, to_document
from nvmebench.search.protocol import Request, Sample, Sampler

_LARGEST_COUNT = 2**62


def _plausible(sample: Sample) -> bool:
    request = sample.request
    times = [sample.seconds, *(rank.seconds for rank in sample.ranks)]
    costs = (sample.cpu_seconds, sample.spent_seconds, sample.blocked_seconds or 0.0)
    return (
        all(math.isfinite(cost) and cost >= 0 for cost in costs)
        and all(0 < count < _LARGEST_COUNT for count in (request.size_bytes, request.repeats))
        and 0 <= sample.written_bytes < _LARGEST_COUNT
        and (bool(sample.error) or (0 < sample.moved_bytes < _LARGEST_COUNT and all(1e-9 < t < 1e9 for t in times)))
    )


def read_journal(path: Path) -> list[Sample]:
    """A last line without its newline was torn by a crash and is dropped. Any earlier damage is refused."""
    try:
        lines = path.read_bytes().split(b"\n")[:-1]
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Restore it, or measure again.") from error
    samples = []
    for number, line in enumerate(lines, 1):
        where = f"{path}, line {number},"
        sample = from_document(Sample, parse_json(line.decode(errors="replace"), where), where)
        if not _plausible(sample):
            raise InputError(f"{where} is damaged: it has an impossible time or size. Restore it, or measure again.")
        samples.append(sample)
    return samples


class Journal:
    """Keeps every sample in memory too, so that a run whose folder fills up still ends in a result."""

    def __init__(self, path: Path, recorded: Sequence[Sample] = ()) -> None:
        self.samples = list(recorded)
        self.failure: OSError | None = None
        self._path = path
        os.truncate(path, path.read_bytes().rfind(b"\n") + 1)

    def append(self, sample: Sample) -> None:
        self.samples.append(sample)
        if self.failure is None:
            try:
                with self._path.open("ab") as stream:
                    stream.write(json.dumps(to_document(sample), separators=(",", ":")).encode() + b"\n")
            except OSError as error:
                self.failure = error


class RecordingSampler:
    """Answers from the journal what it already holds, and records what it has to measure."""

    def __init__(self, live: Sampler, journal: Journal) -> None:
        self._live = live
        self._journal = journal
        self._recorded: dict[Request, deque[Sample]] = defaultdict(deque)
        samples = journal.samples
        # Failures at the very end are what stopped the run. Repeating them would stop it again.
        end = max((index + 1 for index, sample in enumerate(samples) if not sample.error), default=0)
        for sample in samples[:end]:
            self._recorded[sample.request].append(sample)

    def write_cost(self, request: Request) -> int:
        waiting = self._recorded.get(request)
        return waiting[0].written_bytes if waiting else self._live.write_cost(request)

    def sample(self, request: Request, expected_seconds: float, left_seconds: float) -> Sample:
        waiting = self._recorded.get(request)
        if waiting:
            return waiting.popleft()
        sample = self._live.sample(request, expected_seconds, left_seconds)
        self._journal.append(sample)
        return sample
