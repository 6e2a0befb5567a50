"""What a rank does for a sweep: take a sample in step with all other ranks."""

from functools import partial

from nvmebench.aio_setting import DEFAULTS, Setting
from nvmebench.drive.child import pages
from nvmebench.drive.child.engine import Engine, make_engine
from nvmebench.drive.child.launcher import Launcher
from nvmebench.drive.child.subprocess_engine import SubprocessEngine
from nvmebench.drive.child.timing import StepFailed, TimedSteps
from nvmebench.drive.messages import AioOptions, Measure, Timed
from nvmebench.drive.workers.child import cuda
from nvmebench.drive.workers.child.group import Group
from nvmebench.drive.workers.child.service import Service
from nvmebench.drive.workers.messages import Message, expect


def _one_pass(
    engine: Engine | SubprocessEngine, steps: TimedSteps, setting: Setting, op: str, *, read_follows: bool = False
) -> None:
    steps.untimed(lambda: engine.arm(setting, op))
    steps.timed(engine.run)
    steps.untimed(lambda: engine.verify(read_follows=read_follows))


class AioService(Service[AioOptions]):
    def prepare(self) -> None:
        self._on_huge_pages, self._size_bytes = False, 0
        if self.assignment.has_huge_pages or self.options.ordinary_pages:
            pages.allow_huge_pages(False)
        import deepspeed  # noqa: F401

    def load(self) -> None:
        self._engine = make_engine(self.options, self.assignment.gpu, DEFAULTS)
        self._padding = pages.Padding(self.options.padding_bytes)
        self._launcher = Launcher(self.options, self.assignment.gpu)
        # The last command if it was a write, and the timed reads that checked it.
        self._read_back: tuple[Measure, TimedSteps] | None = None
        if self.options.gds:
            cuda.load_gds()

    def handle(self, command: Message) -> Message:
        measure = expect(Measure, command)
        try:
            return self._measure(measure)
        except StepFailed as error:
            self._read_back = None
            self._launcher.release()
            self._engine.start_over(measure.setting)
            return error.failure

    def new_steps(self) -> TimedSteps:
        return TimedSteps(self.group, self.assignment.counted_device)

    def _steps_so_far(self, command: Measure) -> TimedSteps:
        """The reads that checked a write serve as the same setting's read, if that is asked for next."""
        read_back, self._read_back = self._read_back, None
        if read_back and command.op == "read":
            write, reads = read_back
            if (
                write.model_copy(update={"op": "read", "repeats": command.repeats}) == command
                and reads.count <= command.repeats
            ):
                return reads
        return self.new_steps()

    def _choose_buffer(self, command: Measure) -> None:
        """Give up the buffer if the command needs another. The next pass makes that."""
        on_huge_pages = command.huge_pages and self.assignment.has_huge_pages
        if not command.new_buffer and (command.size_bytes, on_huge_pages) == (self._size_bytes, self._on_huge_pages):
            return
        freed_bytes = self._engine.free_buffer()
        pages.return_free_memory()
        if not self._on_huge_pages:
            self._padding.take(freed_bytes)
        if self.assignment.has_huge_pages:
            pages.allow_huge_pages(on_huge_pages)
        self._size_bytes, self._on_huge_pages = command.size_bytes, on_huge_pages

    def _warm_up_new_buffer(self, command: Measure) -> int:
        """Returns how much of it is on huge pages."""
        self._choose_buffer(command)
        before = pages.huge_bytes() if command.huge_pages else 0
        if command.on_freed_pages:
            pages.take_and_free(self.options.workload.footprint_bytes(command.size_bytes))
            self._size_bytes = 0  # No later sample keeps this buffer.
        self._engine.arm(command.setting, "read")
        gained = pages.huge_bytes() - before if command.huge_pages else 0
        self._engine.run()
        self._engine.verify()
        return max(0, gained)

    def _measure(self, command: Measure) -> Timed:
        setting, steps = command.setting, self._steps_so_far(command)
        self._choose_buffer(command)
        steps.untimed(lambda: self._engine.create_files(command.size_bytes, command.file_sets, setting.on_libaio))
        if command.new_buffer:
            huge_bytes = steps.untimed(lambda: self._warm_up_new_buffer(command))
            return self._passes(self._engine, steps, command).reply(huge_bytes=huge_bytes)
        if not command.process:
            return self._passes(self._engine, steps, command).reply()
        self._engine.free_buffer()
        engine = steps.untimed(lambda: self._launcher.engine_for(command, self._engine.seals))
        timed = self._passes(engine, steps, command)
        self._engine.seals = steps.untimed(engine.seals)
        return timed.reply(gds_mode=self._launcher.gds_mode() if setting.use_gds else None)

    def _passes(self, engine: Engine | SubprocessEngine, steps: TimedSteps, command: Measure) -> TimedSteps:
        """Returns the steps that were timed."""
        setting = command.setting
        if stream := command.stream:
            timed = TimedSteps(Group(0, 1, None), self.assignment.counted_device) if command.streams_alone else steps
            steps.untimed(lambda: engine.arm(setting, command.op))
            run = partial(timed.streamed, engine.run, stream, command.repeats)
            if command.streams_alone:
                steps.untimed(run)
            else:
                run()
            steps.untimed(engine.verify)
            return timed
        is_read_later = command.op == "write" and self.options.workload.reads_cover_writes(command.size_bytes)
        reads = None
        # Among several sets of files, a read straight after the write would be the one that a cache answers.
        if is_read_later and command.file_sets == 1:
            reads = self.new_steps()
            self._read_back = (command, reads)
        read_follows = bool(reads) or (is_read_later and command.checks_later)
        while steps.count < command.repeats:
            _one_pass(engine, steps, setting, command.op, read_follows=read_follows)
            if reads:
                _one_pass(engine, reads, setting, "read")
        return steps
