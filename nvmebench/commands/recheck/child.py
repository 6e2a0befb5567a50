"""What a rank does for a recheck: a sweep's samples, with what it saw of the CPUs and the pages."""

import os
from dataclasses import replace
from statistics import fmean

import psutil

from nvmebench.drive.child import pages
from nvmebench.drive.child.service import AioService
from nvmebench.drive.messages import Timed
from nvmebench.drive.workers.messages import Message

_LOOK_SECONDS = 0.05
# Each look is a rest for the drive, so only every so many samples get one.
_SAMPLES_PER_LOOK = 6


class RecheckService(AioService):
    _samples = 0

    def load(self) -> None:
        super().load()
        self._huge_bytes_without_buffer = pages.huge_bytes()

    def _busy_cpus(self) -> float:
        """The share of our CPUs that others use, while all ranks rest."""
        steps = self.new_steps()
        steps.untimed(lambda: None)
        percents = steps.untimed(lambda: psutil.cpu_percent(_LOOK_SECONDS, percpu=True))
        return fmean([percents[cpu] for cpu in os.sched_getaffinity(0) if cpu < len(percents)] or [0]) / 100

    def handle(self, command: Message) -> Message:
        is_due, self._samples = self._samples % _SAMPLES_PER_LOOK == 0, self._samples + 1
        if not is_due:
            return super().handle(command)
        busy = self._busy_cpus()
        reply = super().handle(command)
        if not isinstance(reply, Timed):
            return reply
        huge_bytes = max(0, pages.huge_bytes() - self._huge_bytes_without_buffer)
        timing = replace(reply.timing, busy_cpu_share=round(busy, 2), huge_bytes=huge_bytes)
        return reply.model_copy(update={"timing": timing})
