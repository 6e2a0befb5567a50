"""A candidate's step time and peak RAM: from the first launch and the drive's speeds, corrected by every launch."""

import math
from collections.abc import Sequence
from functools import cache

from nvmebench.commands.optimize.candidates import Candidate, Candidates
from nvmebench.drive.best import has_reads_beside_writes
from nvmebench.host.limits import (
    HUGE_PAGES_VALUE,
    HUGE_PAGES_VARIABLE,
    MALLOC_KEEPS_ALL,
    MALLOC_KEEPS_SMALL,
    MALLOC_MERGES_GAPS,
    MALLOC_RETURNS_ALL,
    THREADS_VARIABLE,
)
from nvmebench.jobs.samples import change_of, phases_of
from nvmebench.runtime.environment import BIND_RANKS
from nvmebench.search.regression import Point, Regression, Term
from nvmebench.search.samples import Sample
from nvmebench.units import GIB, MIB
from nvmebench.zero.keys import OPTIMIZER, OVERLAP, PARAM
from nvmebench.zero.layout import FP32_BYTES

# In the log of a step's time: between launches of one candidate, and what the terms miss of a candidate.
_TIME_NOISE, _TIME_OWN = 0.09, 0.03
# The same for the peak, as a share of it.
_RAM_NOISE, _RAM_OWN = 0.04, 0.03
# A launch that was stopped would have gone on to at least about this much more.
_BEYOND_THE_STOP = 1.05
_UNKNOWN_BYTES_PER_SECOND = GIB
_GAPS_ELEMENTS = 10**7


def _has(candidate: Candidate, tunable: str) -> float:
    return float(tunable in candidate.change.env.get(HUGE_PAGES_VARIABLE, ""))


def least_bytes_of(sample: Sample) -> int:
    """Its peak, without the states that nvmebench's swapper kept in spare RAM."""
    return sample.least_ram_bytes or sample.peak_ram_bytes


def headroom(candidate: Candidate) -> float:
    """If malloc gives nothing back, batches of varying length raise the peak after the steps that a launch takes."""
    return 1.2 if _has(candidate, MALLOC_KEEPS_ALL) else 1.04


class Prediction:
    """`samples` hold at least one launch of the baseline that worked."""

    def __init__(self, candidates: Candidates, samples: Sequence[Sample]) -> None:
        self._candidates, self._plan, self._profiled = candidates, candidates.plan, candidates.profiled
        launched = [(candidates.of(change_of(sample)), sample) for sample in samples]
        worked = [(candidate, sample) for candidate, sample in launched if not sample.error]
        first = next(sample for candidate, sample in worked if candidate is candidates.baseline)
        self._unexplained_bytes = least_bytes_of(first) - sum(candidates.baseline.launched.ram_parts.values())
        self._time_point, self._ram_point = cache(self._time_terms), cache(self._ram_terms)
        peaks = [(each, least_bytes_of(sample)) for each, sample in worked]
        self._fit_ram(peaks)
        stopped = [(each, _BEYOND_THE_STOP * s.peak_ram_bytes) for each, s in launched if s.error and s.peak_ram_bytes]
        self._fit_ram([*peaks, *((each, least) for each, least in stopped if least > self.least_ram_bytes(each))])
        # What a candidate needs of the RAM decides how many states it keeps there, and so its time.
        self._read_first(first)
        times = [math.log(sample.seconds) for _, sample in worked]
        self._time = Regression([self._time_point(each) for each, _ in worked], times, [_TIME_NOISE] * len(worked))

    def _fit_ram(self, peaks: Sequence[tuple[Candidate, float]]) -> None:
        points, sizes = [self._ram_point(each, False) for each, _ in peaks], [peak for _, peak in peaks]
        self._ram = Regression(points, sizes, [_RAM_NOISE * size for size in sizes])

    def _read_first(self, first: Sample) -> None:
        phases, drive = phases_of(first).values(), self._plan.drive
        waited = sum(phase.wait_seconds for phase in phases)
        self._compute_seconds = max(first.seconds - waited, first.seconds / 100)
        self._speeds = [
            speed or _UNKNOWN_BYTES_PER_SECOND for speed in (drive.read_bytes_per_second, drive.write_bytes_per_second)
        ]
        # The job's own transfers are smaller than a sweep's, and partly overlap its work.
        expected = self._drive_seconds(self._candidates.baseline)
        self._wait_ratio = waited / expected if expected and waited else 1.0

    def _has_swept_aio(self, candidate: Candidate) -> bool:
        now, own = candidate.job.aio, self._candidates.baseline.job.aio
        return any(a != b for a, b in zip(now.handle_arguments[1:], own.handle_arguments[1:], strict=True))

    def _more_states_on_drive(self, candidate: Candidate) -> int:
        """Than by its estimate, which the launches have not corrected."""
        estimate = candidate.launched
        return estimate.states_in_ram_bytes - estimate.states_in_ram_beside(self.least_ram_bytes(candidate))

    def written_bytes(self, candidate: Candidate) -> int:
        """In a step."""
        return candidate.launched.written_bytes_per_step + self._more_states_on_drive(candidate)

    def _transfer_seconds(self, candidate: Candidate, read_bytes: int, written_bytes: int) -> float:
        if has_reads_beside_writes(self._plan.drive.workload):
            read_bytes = max(0, read_bytes - written_bytes)
        seconds = read_bytes / self._speeds[0] + written_bytes / self._speeds[1]
        return seconds / self._plan.drive.gain if self._has_swept_aio(candidate) else seconds

    def _drive_seconds(self, candidate: Candidate) -> float:
        read_bytes = candidate.launched.read_bytes_per_step + self._more_states_on_drive(candidate)
        return self._transfer_seconds(candidate, read_bytes, self.written_bytes(candidate))

    def seconds_per_swapped_byte(self, candidate: Candidate) -> float:
        """To read it and write it again."""
        return self._wait_ratio * self._transfer_seconds(candidate, 1, 1)

    def _time_terms(self, candidate: Candidate) -> Point:
        """The means come from launches of several architectures on a CPU. On a GPU they are guesses."""
        layout, job, on_gpu, env = (
            candidate.launched.job.layout,
            candidate.job,
            self._candidates.machine.on_gpu,
            candidate.change.env,
        )
        waiting = self._wait_ratio * self._drive_seconds(candidate)
        seconds = self._compute_seconds + waiting
        io_share, trained = waiting / seconds, max(1, layout.trainable_elements)
        swapped = layout.elements(layout.swapped_params) / layout.elements(layout.partitions)
        is_remote = job.stage == 3 and (on_gpu or job.ranks > 1)
        threads = int(env.get(THREADS_VARIABLE, self._profiled.threads))
        cores = self._candidates.cores_a_rank
        swaps_states = job.swaps(OPTIMIZER) and layout.trains and not layout.pieces
        prefetch = min(1.0, layout.prefetch_elements / (4 * max(layout.model.elements.values()))) ** 0.25
        largest_group = layout.pieces.elements if layout.pieces else max(1, layout.elements(layout.largest_sub_group))
        terms = (
            Term(1, 0, 1),
            Term(math.log(seconds), 1, 0),
            Term(math.log(seconds / self._compute_seconds), 0, 0.3),
            Term(_has(candidate, HUGE_PAGES_VALUE), -0.15, 0.1),
            Term(_has(candidate, MALLOC_RETURNS_ALL), 0.1, 0.1),
            Term(_has(candidate, MALLOC_KEEPS_SMALL) + _has(candidate, MALLOC_KEEPS_ALL), -0.13, 0.08),
            Term(_has(candidate, MALLOC_KEEPS_ALL), -0.05, 0.06),
            Term(1 - min(self._profiled.threads, cores) / min(threads, cores), -0.3, 0.3),
            # Threads that outnumber the cores wait for each other.
            Term(threads > cores, 0.2, 0.2),
            Term(BIND_RANKS in env, -0.02, 0.07),
            # Stage 3 gathers and releases every parameter in both passes.
            Term((job.stage == 3) - (self._candidates.own.stage == 3), 0.15, 0.15),
            Term(bool(candidate.change.cpus), 0, 0.1),
            Term(swaps_states, 0.1, 0.1),
            Term(bool(layout.pieces), -0.1, 0.15),
            Term(job.uses_reflow, -0.3 if on_gpu else -0.05, 0.15),
            Term(on_gpu and layout.trains and job.offloads(OPTIMIZER), 0.4, 0.3),
            Term(on_gpu and job.offloads(PARAM), 0.2, 0.2),
            Term(swapped, 0.1, 0.1),
            Term(job.swaps(PARAM), 0.02, 0.03),
            Term(max(swapped, is_remote / 2) * prefetch, -0.03, 0.1),
            Term(layout.trains * math.log10(largest_group), 0.05, 0.04),
            Term(len(layout.sub_groups) * 1e-3 / seconds, 1, 1),
            Term(layout.unswapped_gradient_bytes / FP32_BYTES / trained, -0.02, 0.05),
            Term(swaps_states and job.optimizer_buffers > max(job.states + 1, layout.least_optimizer_buffers), 0, 0.04),
            Term(bool(layout.pieces or (swaps_states and job.pipelines)) * io_share, -0.3, 0.2),
            Term(self._has_swept_aio(candidate) * io_share, 0, 0.1),
            Term(math.log2(job.aio.swap_threshold_bytes / MIB) * io_share, 0, 0.02),
            Term(layout.trains * math.log10(max(1, min(layout.bucket_elements, trained))), -0.02, 0.03),
            Term(on_gpu and job.switch(OVERLAP, default=job.stage == 3), -0.05, 0.05),
            Term(on_gpu * sum(job.switch(f"{block}.pin_memory") for block in (PARAM, OPTIMIZER)), -0.05, 0.07),
        )
        return Point(candidate, terms, _TIME_OWN)

    def _ram_terms(self, candidate: Candidate, whole: bool) -> Point:
        estimate, job = candidate.whole if whole else candidate.launched, candidate.launched.job
        heap, copies, total = estimate.heap_bytes, estimate.copies_bytes, sum(estimate.ram_parts.values())
        terms = (
            # Activations, data and whatever else the script holds.
            Term(1, 0, max(100 * MIB * self._plan.ranks, abs(self._unexplained_bytes))),
            Term(total - heap - copies, 1, 0.02),
            Term(heap, 0.8, 0.3),
            Term(copies, 1, 0.3),
            Term(heap * _has(candidate, MALLOC_RETURNS_ALL), -0.4, 0.3),
            Term(heap * _has(candidate, MALLOC_KEEPS_SMALL), 0.25, 0.2),
            Term((heap + copies) * _has(candidate, MALLOC_KEEPS_ALL), 0.5, 0.3),
            Term(heap * _has(candidate, MALLOC_MERGES_GAPS), -0.7, 0.3),
            # A full bucket's copies are made at once, and leave larger gaps in the heap.
            Term(bool(heap) * job.ranks * min(job.layout.bucket_elements, _GAPS_ELEMENTS), 15, 15),
            Term(total * (job.stage != self._candidates.own.stage), 0, 0.1),
            # Each small allocation that is barely used can take a whole huge page.
            Term(total * _has(candidate, HUGE_PAGES_VALUE), 0.01, 0.08),
        )
        return Point((candidate, whole), terms, _RAM_OWN * total)

    def log_seconds(self, candidate: Candidate) -> float:
        return self._time.mean(self._time_point(candidate))

    def deviation(self, candidate: Candidate, other: Candidate) -> float:
        """The standard deviation of the log of the ratio of their times."""
        return self._time.deviation_from(self._time_point(candidate), self._time_point(other))

    def least_ram_bytes(self, candidate: Candidate, *, whole: bool = False) -> float:
        """What it needs as it is launched, or with the whole model."""
        return self._ram.mean(self._ram_point(candidate, whole and candidate.whole is not candidate.launched))

    def ram_deviation(self, candidate: Candidate) -> float:
        """The standard deviation of what it needs as it is launched, once the baseline's peak is known."""
        points = (self._ram_point(each, False) for each in (candidate, self._candidates.baseline))
        return self._ram.deviation_from(*points)

    def saving_bytes(self, candidate: Candidate) -> int:
        """What no launch shows: `run --ram` has to keep it within its limit too."""
        return candidate.whole.gathering_bytes * candidate.job.uses_our_swapper

    def needed_bytes(self, candidate: Candidate) -> float:
        """The least limit that it may be launched with."""
        return headroom(candidate) * self.least_ram_bytes(candidate, whole=True) + self.saving_bytes(candidate)

    def peak_ram_bytes(self, candidate: Candidate, *, whole: bool = False) -> float:
        """With the states that it keeps in spare RAM."""
        least_bytes = self.least_ram_bytes(candidate, whole=whole)
        return least_bytes + (candidate.whole if whole else candidate.launched).states_in_ram_beside(least_bytes)

    def gpu_bytes(self, candidate: Candidate) -> int:
        return self._profiled.peak_gpu_bytes + candidate.whole.gpu_bytes - self._candidates.baseline.whole.gpu_bytes
