"""Timing a stream on a limit that lets passes through in batches, by a clock of the test's own."""

import itertools
from types import SimpleNamespace

import pytest

from nvmebench.search.samples import Stream

pytestmark = pytest.mark.slow  # It imports torch.


@pytest.mark.parametrize(("per_batch", "pass_seconds"), [(3, 0.002), (3, 0.015), (10, 0.004), (1, 0.1)])
def test_the_speed_is_the_limit_wherever_in_a_batch_the_stream_begins(monkeypatch, per_batch, pass_seconds):
    from nvmebench.drive.child import timing as child
    from nvmebench.drive.workers.child.group import Group

    for milliseconds in range(0, 100, 3):
        clock, numbers = SimpleNamespace(now=milliseconds / 1000), itertools.count()

        def one_pass(clock=clock, numbers=numbers):
            clock.now = max(clock.now, next(numbers) // per_batch * 0.1) + pass_seconds
            return pass_seconds, 0.0

        monkeypatch.setattr(child, "time", SimpleNamespace(perf_counter=lambda c=clock: c.now, sleep=lambda _: None))
        steps = child.TimedSteps(Group(0, 1, None), "")
        steps.streamed(one_pass, Stream(0.35, 0.2), 10_000)
        reply = steps.reply()
        assert reply.timed_passes / reply.span_seconds == pytest.approx(per_batch / 0.1, rel=0.01), milliseconds
