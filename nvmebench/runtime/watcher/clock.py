"""Where the time of one step goes: its phases, and the I/O in each."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable
from typing import Any

OTHER = "other"


def _kind_of(path: str) -> str:
    name = path.rpartition("/")[2]
    return "parameters" if "_param." in name else "gradients" if "_gradient_" in name else "optimizer state"


class Clock:
    """Its times are seconds since the step began."""

    def __init__(self) -> None:
        # Waits for the GPU, so that its work counts in the phase that queued it.
        self.synchronize: Callable[[], None] = lambda: None
        self.phase = OTHER
        self._depth = 0
        # For each handle with work outstanding: since when, and its bytes by (op, kind).
        self._pending: dict[int, tuple[float, dict[tuple[str, str], int]]] = {}
        self._began = time.perf_counter()
        self._reset()

    def _reset(self) -> None:
        self._phase_began = 0.0
        self._spans: dict[str, list[tuple[float, float]]] = {}
        # By (phase, op, kind): bytes, and seconds of waiting.
        self._transfers: dict[tuple[str, str, str], list[float]] = {}

    def now(self) -> float:
        return time.perf_counter() - self._began

    def _add_span(self, name: str, start: float, end: float) -> None:
        self._spans.setdefault(name, []).append((start, end))

    def _switch(self, phase: str) -> None:
        self.synchronize()
        now = self.now()
        self._add_span(self.phase, self._phase_began, now)
        self.phase, self._phase_began = phase, now

    def enter(self, phase: str) -> None:
        """The outermost counts: a forward pass that gradient checkpointing repeats is part of the backward pass."""
        self._depth += 1
        if self._depth == 1:
            self._switch(phase)

    def leave(self) -> bool:
        """Whether that was the outermost."""
        self._depth = max(0, self._depth - 1)
        if not self._depth:
            self._switch(OTHER)
        return not self._depth

    def _transfer(self, op: str, kind: str) -> list[float]:
        return self._transfers.setdefault((self.phase, op, kind), [0, 0.0])

    def submitted(self, handle: int, op: str, path: str, size_bytes: int, start: float) -> None:
        """Submitting opens a file and may copy the buffer, and the job waits for that too."""
        end, kind = self.now(), _kind_of(path)
        transfer = self._transfer(op, kind)
        transfer[0] += size_bytes
        transfer[1] += end - start
        self._add_span("wait", start, end)
        sizes = self._pending.setdefault(handle, (start, {}))[1]
        sizes[op, kind] = sizes.get((op, kind), 0) + size_bytes

    def waited(self, handle: int, start: float) -> None:
        """One wait ends all that the handle has outstanding, so its time is shared by bytes."""
        end = self.now()
        since, sizes = self._pending.pop(handle, (start, {}))
        total = sum(sizes.values())
        if not total:
            return
        self._add_span("wait", start, end)
        for (op, kind), size_bytes in sizes.items():
            self._transfer(op, kind)[1] += (end - start) * size_bytes / total
        for op in {op for op, _ in sizes}:
            self._add_span(op, since, end)

    def mark(self) -> Any:
        """The step so far, for `rewind`."""
        self._switch(self.phase)
        return copy.deepcopy((self._phase_began, self._spans, self._transfers))

    def rewind(self, mark: Any) -> None:
        """Takes the time and the transfers since the mark out of the step."""
        self.synchronize()
        seconds, self._spans, self._transfers = copy.deepcopy(mark)
        self._pending = {handle: (min(since, seconds), sizes) for handle, (since, sizes) in self._pending.items()}
        self._phase_began, self._began = seconds, time.perf_counter() - seconds

    def end_step(self) -> dict[str, Any]:
        """The step that ends now. The next begins at once, so that no time goes uncounted."""
        self._switch(self.phase)
        seconds, spans = self._phase_began, self._spans
        for since, sizes in self._pending.values():
            for op in {op for op, _ in sizes}:
                self._add_span(op, since, seconds)
        step = {"seconds": seconds, "spans": spans, "transfers": self._transfers}
        self._pending = {handle: (0.0, sizes) for handle, (_, sizes) in self._pending.items()}
        self._began += seconds
        self._reset()
        return step


def summary(step: dict[str, Any]) -> dict[str, Any]:
    """A step without its spans, as JSON can hold it."""
    phases = {
        name: sum(end - start for start, end in spans)
        for name, spans in step["spans"].items()
        if name not in ("wait", "read", "write")
    }
    transfers = [
        {"phase": phase, "op": op, "kind": kind, "moved_bytes": moved, "wait_seconds": waited}
        for (phase, op, kind), (moved, waited) in step["transfers"].items()
    ]
    return {"seconds": step["seconds"], "phase_seconds": phases, "transfers": transfers}


CLOCK = Clock()
