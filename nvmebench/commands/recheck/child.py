"""What a rank does for a recheck: a sweep's samples, with what it saw of the CPUs and the pages."""

import os
from dataclasses import replace
from statistics import fmean

import psutil

from nvmebench.drive.child.service import AioService
from nvmebench.drive.messages import Measure, Timed
from nvmebench.drive.workers.messages import Message, expect

_LOOK_SECONDS = 0.05


class RecheckService(AioService):
    _process: str | None = None

    def _busy_cpus(self) -> float:
        """The share of our CPUs that others use, while all ranks rest."""
        self.launcher.release()
        steps = self.new_steps()
        steps.untimed(lambda: None)
        percents = steps.untimed(lambda: psutil.cpu_percent(_LOOK_SECONDS, percpu=True))
        return fmean([percents[cpu] for cpu in os.sched_getaffinity(0) if cpu < len(percents)] or [0]) / 100

    def handle(self, command: Message) -> Message:
        process = expect(Measure, command).process
        if process in (None, self._process):
            return super().handle(command)
        self._process, busy = process, self._busy_cpus()
        reply = super().handle(command)
        if not isinstance(reply, Timed):
            return reply
        timing = replace(reply.timing, busy_cpu_share=round(busy, 2), huge_bytes=self.launcher.huge_bytes)
        return reply.model_copy(update={"timing": timing})
