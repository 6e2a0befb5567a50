"""What a rank does for a sweep: take a sample in step with all other ranks. Children only."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from nvmebench.host.activity import read_counters
from nvmebench.measure import cuda
from nvmebench.measure.channel import Message
from nvmebench.measure.engine import Engine
from nvmebench.measure.fresh import FreshEngine, FreshFailed, make_engine
from nvmebench.measure.group import Group, StepFailed
from nvmebench.measure.launcher import Launcher
from nvmebench.measure.operator import load_aio
from nvmebench.measure.stamps import DataError
from nvmebench.search.protocol import Request
from nvmebench.settings import Setting
from nvmebench.workload import Op

T = TypeVar("T")


class OperatorService:
    """Only builds and loads the operator."""

    def __init__(self, options: Mapping[str, Any], group: Group) -> None:
        self.options = options
        self.group = group
        import deepspeed  # noqa: F401  Slow, but not compilation, so it stays out of `load`.

    def load(self) -> None:
        load_aio()


class TimedSteps:
    """Runs steps behind barriers, and adds up the timed ones with what the drive's counters saw during them."""

    def __init__(self, group: Group, device: str) -> None:
        self._group, self._device = group, device
        self.totals: Message = {"seconds": 0.0, "cpu_seconds": 0.0}
        self.count = 0

    def untimed(self, action: Callable[[], T]) -> T:
        try:
            result = action()
        except (DataError, FreshFailed, OSError, RuntimeError) as error:
            self._group.barrier(str(error) or type(error).__name__)
            raise
        self._group.barrier()
        return result

    def timed(self, action: Callable[[], tuple[float, float]]) -> None:
        before = read_counters(self._device)
        seconds, cpu_seconds = self.untimed(action)
        after = read_counters(self._device)
        self.count += 1
        found: Message = {"seconds": seconds, "cpu_seconds": cpu_seconds}
        if before and after:
            found["device_read_bytes"] = after.read_bytes - before.read_bytes
            found["device_written_bytes"] = after.written_bytes - before.written_bytes
        for name, value in found.items():
            self.totals[name] = self.totals.get(name, 0) + value


def _one_pass(engine: Engine | FreshEngine, steps: TimedSteps, key: str, op: Op, *, read_follows: bool) -> None:
    steps.untimed(lambda: engine.arm(key, op))
    steps.timed(engine.run)
    steps.untimed(lambda: engine.verify(read_follows=read_follows))


class SweepService(OperatorService):
    def load(self) -> None:
        self._engine = make_engine(self.options)
        self._launcher = Launcher(self.options)
        self._read_back: tuple[object, TimedSteps] | None = None
        if self.options["gds"]:
            cuda.load_gds()

    def handle(self, command: Message) -> Message:
        request = Request(**command["request"])
        identity = (request.key, request.size_bytes, request.process)
        read_back, self._read_back = self._read_back, None
        steps = TimedSteps(self.group, self.options["counted_device"])
        # The read that checked a write was timed too, and serves as the same setting's read if that is asked next.
        if request.op == "read" and read_back and read_back[0] == identity and read_back[1].count <= request.repeats:
            steps = read_back[1]
        try:
            steps.untimed(lambda: self._engine.create_files(request.size_bytes))
            engine: Engine | FreshEngine = self._engine
            if request.process:
                engine = steps.untimed(lambda: self._launcher.engine_for(request, self._engine.seals))
            reads = None
            if request.op == "write" and not request.process and self._engine.reads_cover_writes:
                reads = TimedSteps(self.group, self.options["counted_device"])
                self._read_back = (identity, reads)
            while steps.count < request.repeats:
                _one_pass(engine, steps, request.key, request.op, read_follows=bool(reads))
                if reads:
                    _one_pass(engine, reads, request.key, "read", read_follows=False)
        except StepFailed as error:
            self._read_back = None
            self._launcher.release()
            self._engine.forget_files()
            return {"failed": str(error)}
        return {"timing": steps.totals, "notes": self._notes(engine, request)}

    def _notes(self, engine: Engine | FreshEngine, request: Request) -> dict[str, str]:
        if isinstance(engine, Engine):
            return {}
        state = engine.state()
        self._engine.seals = state["seals"]
        if request.stage == "pages":
            return {"huge_bytes": str(state["huge_bytes"])}
        return self._launcher.gds_notes() if Setting.from_key(request.key).use_gds else {}
