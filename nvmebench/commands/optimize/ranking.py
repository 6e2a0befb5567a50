"""What the launches so far say of each candidate, and who leads."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from nvmebench.commands.optimize.candidates import Candidate, Candidates
from nvmebench.commands.optimize.plan import BASELINE
from nvmebench.commands.optimize.prediction import Prediction, headroom, least_bytes_of
from nvmebench.findings import Finding
from nvmebench.jobs.samples import change_of, losses_agree, obstacle_to_comparing
from nvmebench.search.samples import Sample, failed_keys

# In the log of the time: a candidate this close to the fastest counts as equally fast.
TIE = 0.03
# torch reserves GPU memory in blocks, so two launches of one config can differ by this much.
GPU_TOLERANCE = 1.02
# A result that is no faster must take at most this share of the RAM or of the writes, and must not look slower.
_LEANER_SHARE = 0.8


class LaunchRanking:
    def __init__(self, candidates: Candidates, samples: Sequence[Sample]) -> None:
        self.candidates, self._plan = candidates, candidates.plan
        self.prediction = Prediction(candidates, samples)
        self.by_key = {sample.request.key: candidates.of(change_of(sample)) for sample in samples}
        self.failed = failed_keys(samples)
        self.out_of_ram = {sample.request.key for sample in samples if sample.ruled_out}
        self.launches: dict[str, list[Sample]] = defaultdict(list)
        for sample in samples:
            if not sample.error:
                self.launches[sample.request.key].append(sample)

    def peak(self, key: str) -> int:
        return max(sample.peak_ram_bytes for sample in self.launches[key])

    def gpu_peak(self, key: str) -> int:
        return max(sample.peak_gpu_bytes for sample in self.launches[key])

    def ram_bytes(self, key: str) -> float:
        """Measured, unless the model is cut down."""
        is_cut_down = self.candidates.profiled.whole
        return self.prediction.peak_ram_bytes(self.by_key[key], whole=True) if is_cut_down else self.peak(key)

    def least_ram_bytes(self, key: str) -> float:
        if self.candidates.profiled.whole:
            return self.prediction.least_ram_bytes(self.by_key[key], whole=True)
        return max(map(least_bytes_of, self.launches[key]))

    def fits(self, key: str, margin: float = 1.0) -> bool:
        """The user's own job has run, so it fits any limit that the user did not set."""
        plan, is_own = self._plan, key == BASELINE
        gpu = self.prediction.gpu_bytes(self.by_key[key]) if self.candidates.profiled.whole else self.gpu_peak(key)
        fits_gpu = gpu <= GPU_TOLERANCE * (plan.gpu_bytes or math.inf) or (is_own and not plan.options.gpu_memory)
        is_exempt = is_own and not plan.options.ram and not self.candidates.profiled.whole
        needed_bytes = margin * self.least_ram_bytes(key) + self.prediction.saving_bytes(self.by_key[key])
        peak_bytes = max(self.ram_bytes(key), needed_bytes)
        return fits_gpu and (is_exempt or peak_bytes <= plan.ram_bytes)

    def estimated_ratio(self, key: str) -> float:
        """The baseline's time over its own."""
        time = self.prediction.log_seconds
        return math.exp(time(self.candidates.baseline) - time(self.by_key[key]))

    def advantages(self, key: str) -> list[str]:
        """What it does better than the baseline, apart from speed."""
        candidates, own, candidate = self.candidates, self.candidates.baseline, self.by_key[key]
        written = self.prediction.written_bytes
        reasons = {
            "fit your limits": not self.fits(BASELINE),
            "save RAM": self.ram_bytes(key) <= _LEANER_SHARE * self.ram_bytes(BASELINE),
            "spare the drive": written(candidate) < _LEANER_SHARE * written(own),
            "resume safely": candidates.spoils_checkpoints(own) and not candidates.spoils_checkpoints(candidate),
        }
        return [reason for reason, holds in reasons.items() if holds]

    def is_leaner(self, key: str, ratio: float) -> bool:
        return not self.fits(BASELINE) or (bool(self.advantages(key)) and math.log(ratio) > -TIE)

    @property
    def obstacle(self) -> Finding | None:
        """Why no candidate can be shown to compute what the user's config does."""
        return obstacle_to_comparing(self.launches[BASELINE], BASELINE)

    def losses_agree(self, key: str) -> bool | None:
        return losses_agree(self.launches[BASELINE], self.launches[key])

    @property
    def usable(self) -> list[str]:
        """The candidates that could be applied."""
        keys = (key for key in self.by_key if key != BASELINE and key not in self.failed)
        return [key for key in keys if self.fits(key) and self.losses_agree(key)]

    def footprint(self, candidate: Candidate) -> float:
        """RAM and wear, each as a share of the baseline's."""
        pair = (candidate, self.candidates.baseline)
        ram, own_ram = (self.prediction.peak_ram_bytes(each, whole=True) for each in pair)
        written, own_written = map(self.prediction.written_bytes, pair)
        return ram / own_ram + written / max(1, own_written, written)

    def leader(self, among: Iterable[str]) -> str | None:
        """One that needs no NVMe, if any does without; then the fastest; among ties the one that takes least."""
        keys = list(among)
        keys = [key for key in keys if not self.by_key[key].uses_nvme] or keys
        keys = [key for key in keys if self.fits(key, headroom(self.by_key[key]))] or keys
        times = {key: self.prediction.log_seconds(self.by_key[key]) for key in keys}
        tied = [key for key in keys if times[key] <= min(times.values()) + TIE]
        return min(tied, key=lambda key: self.footprint(self.by_key[key]), default=None)
