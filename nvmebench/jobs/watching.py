"""Running a command until its ranks have taken their steps, or it is clear that they will not."""

import json
import os
import selectors
import shutil
import socket
import struct
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

import psutil

from nvmebench.errors import InputError, NvmebenchError
from nvmebench.findings import Finding
from nvmebench.host.activity import DriveInUse
from nvmebench.host.toolchain import COMPILING, is_compiling
from nvmebench.jobs import causes
from nvmebench.jobs.causes import Progress
from nvmebench.jobs.guard import Guard
from nvmebench.jobs.keeper.starter import GuardUnavailable
from nvmebench.jobs.launch_folder import launch_folder
from nvmebench.jobs.launch_line import Redaction
from nvmebench.jobs.limits import OutOfRam, TrialSetup, Usage
from nvmebench.jobs.messages import MESSAGE, WARM_UP_STEPS, Message, Profile, nodes_of
from nvmebench.jobs.processes import JobProcesses, has_ranks_elsewhere, usage
from nvmebench.jobs.ram import JobRam
from nvmebench.jobs.real_folders import RealFolders
from nvmebench.observer import Observer
from nvmebench.shell import cannot_start
from nvmebench.units import GIB, MIB, counted, few_of, format_size

# An unguarded process needs seconds to import DeepSpeed, so it is found in time. Steps are disturbed less often.
_STARTING_LOOK_SECONDS, _STEPPING_LOOK_SECONDS = 0.2, 2.0
# Between two looks at the job's RAM and a trial's limits. It maps and unmaps its weight files while it starts.
_STARTING_LIMIT_SECONDS, _STEPPING_LIMIT_SECONDS = 0.01, 0.1
# Without --timeout, a job hangs once it has moved no data for this long: with idle CPUs, or with busy ones.
IDLE_SECONDS, BUSY_SECONDS = 120.0, 1800.0
# A launcher that only waits stays below these.
_IDLE_CPU_SHARE, _IDLE_BYTES = 0.1, MIB
# fp16 halves its loss scale at each overflow, from 2**32 at most.
_MAX_OVERFLOWS = 100
# With the same exception: once DeepSpeed is imported, and before that, when it may come from a script's helpers.
_MAX_CRASHES, _MAX_EARLY_CRASHES = 3, 20
# What the job must leave free of the disk that holds its discarded writes, or half of what there was.
_RESERVED_DISK_BYTES = GIB
_RUNS_ON = (
    "The job has no optimizer yet, but it has data or settings for training, so it runs on until it trains or ends. If "
    "it never trains, leave out Trainer's train_dataset and the config's offload_optimizer to have it stopped here."
)


@dataclass
class Watched:
    # None on a node without rank 0.
    profile: Profile | None = None
    # The drive behind each of the job's swap folders.
    drives: dict[str, str] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    skipped_saves: list[str] = field(default_factory=list)
    loads_checkpoint: bool = False
    # The processes that have read a config.
    rank_pids: set[int] = field(default_factory=set)
    # Only for a trial. The config is the one that the job gave, before any change.
    config: dict[str, Any] | None = None
    usage: Usage | None = None
    # The end of the job's own output.
    output: str = ""
    failure: NvmebenchError | None = None
    config_may_be_the_cause: bool = False
    # What the job's own code raised, or the signal that ended it, unless it ran out of something that it needs.
    crash: str | None = None

    def notes(self) -> list[Finding]:
        """What a reader of the job's figures should know about how they came about."""
        profile, notes = self.profile, {}
        assert profile
        if self.skipped_saves:
            notes["saves-skipped"] = f"Saving was skipped, and is not in the times: {few_of(self.skipped_saves)}."
        if profile.overflow_steps:
            notes["overflows-skipped"] = (
                f"{counted(profile.overflow_steps, 'step')} in which fp16 overflowed did not count."
            )
        if profile.evaluation_passes:
            passes = counted(profile.evaluation_passes, "forward call")
            notes["evaluation-timed"] = f"The timed steps include {passes} without gradients, in training mode."
        if profile.untimed_passes:
            passes = counted(profile.untimed_passes, "forward call")
            notes["evaluation-skipped"] = f"Evaluation is not in the times and bytes: {passes} between the timed steps."
        if later_bytes := sum(process.second_epoch_ram_bytes for process in nodes_of(profile.processes)[0]):
            notes["second-epoch-counted"] = (
                f"The peak of RAM includes {format_size(later_bytes)} that the data loaders will keep from the second "
                "epoch on. Persistent workers would save that."
            )
        if profile.engines > 1:
            notes["several-engines"] = (
                f"The job has {profile.engines} engines. Times, bytes and RAM cover all; the model and config are "
                "one's."
            )
        return [Finding("note", "job", seen, code=code) for code, seen in notes.items()]


class _OverlayFault(Exception):
    """The job cannot run under the kernel guard."""


class _Activity:
    """Since when the job has told nothing, and since when it has not moved data either."""

    def __init__(self) -> None:
        self.told_at = self._moved_at = time.monotonic()
        self._cpu_seconds, self._moved_bytes = 0.0, 0

    def hung_seconds(self, alive: Sequence[psutil.Process], timeout: float | None) -> float | None:
        now = time.monotonic()
        if timeout:
            return timeout if now - self.told_at > timeout else None
        used = list(usage(alive))
        cpu_seconds, moved_bytes = sum(cpu for cpu, _ in used), sum(moved for _, moved in used)
        if abs(moved_bytes - self._moved_bytes) > _IDLE_BYTES or self.told_at > self._moved_at:
            self._moved_at, self._cpu_seconds, self._moved_bytes = now, cpu_seconds, moved_bytes
        quiet = now - self._moved_at
        if quiet < IDLE_SECONDS:
            return None
        is_idle = abs(cpu_seconds - self._cpu_seconds) < _IDLE_CPU_SHARE * quiet and not has_ranks_elsewhere(alive)
        return quiet if is_idle or quiet > BUSY_SECONDS else None


class _Watcher:
    def __init__(
        self, stack: ExitStack, steps: int | None, guard: Guard, observer: Observer, trial: TrialSetup | None
    ) -> None:
        self._stack, self._guard, self._observer = stack, guard, observer
        self._progress, self._activity = Progress(steps or 0), _Activity()
        self._looked_at = time.monotonic()
        # By a message's text and the step: the processes that were alive each time that the job sent it.
        self._rounds: dict[tuple[str, int], list[set[int]]] = {}
        self._started: set[int] = set()
        # Those of them whose engine has an optimizer.
        self._trainers: set[int] = set()
        self._finished: set[int] = set()
        self._has_run_to_its_end = False
        # From a job that has taken its steps without an optimizer, and runs on because it may yet train.
        self._inferred: Message | None = None
        of_trial = trial and {"seed": trial.seed, "changes": trial.changes, "stage": trial.stage}
        settings = {"warm_up_steps": WARM_UP_STEPS, "steps": steps, "trial": of_trial, "guard": guard.kind}
        settings["only_infers"] = bool(trial and trial.only_infers)
        self._folder = stack.enter_context(launch_folder(settings))
        self._reserved_disk_bytes = min(_RESERVED_DISK_BYTES, shutil.disk_usage(self._folder.path).free // 2)
        self._listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        descriptor = os.open(self._folder.path, os.O_PATH)  # A socket's own path is limited to 107 bytes.
        stack.callback(os.close, descriptor)
        self._listener.bind(f"/proc/self/fd/{descriptor}/parent.sock")
        self._listener.listen(socket.SOMAXCONN)
        self._selector = stack.enter_context(selectors.DefaultSelector())
        self._selector.register(self._listener, selectors.EVENT_READ)
        self.job = JobProcesses(self._folder, keeps_output=bool(trial))
        real = self._real = RealFolders(stack, guard, self._folder, self.job)
        self._ram = JobRam()
        used = Usage(trial, self._ram) if trial else None
        self.watched = Watched(drives=real.drives, findings=real.findings, usage=used)

    def _repeats(self, message: Message) -> int:
        """In how many starts of the job it came with no step between. A script may restart its job for ever."""
        rounds = self._rounds.setdefault((message.text, self._progress.count("step")), [])
        if not rounds or message.pid not in rounds[-1]:
            rounds.append({message.pid, *(process.pid for process in self.job.look())})
        return len(rounds)

    def _start(self, message: Message) -> None:
        if message.trains and not self._trainers:  # Any steps so far were those of an evaluation.
            self._progress.latest.pop("step", None)
            self._inferred = None
        self._started.add(message.pid)
        self._trainers |= {message.pid} if message.trains else set()

    def _note(self, message: Message) -> None:
        watched, steps_before = self.watched, self._progress.count("step")
        if message.kind != "step" or message.count > steps_before:
            self._progress.add(message)
        self._activity.told_at = time.monotonic()
        match message.kind:
            case "configured" if self._repeats(message) > _MAX_CRASHES:
                raise NvmebenchError(
                    f"The command restarted the job {_MAX_CRASHES} times, and it stopped each time "
                    f"{self._progress}. Its own output above should say why."
                )
            case "configured":
                watched.rank_pids.add(message.pid)
                self._ram.end_preparing()
            case "given" if message.pid not in self._trainers:  # A reference model's config may follow.
                watched.config = message.config
            case "loaded":
                watched.loads_checkpoint = True
            case "started":
                self._start(message)
            case "inferred" if not self._inferred or message.profile:
                if not self._inferred:
                    self._observer.say(_RUNS_ON)
                self._inferred = message
            case "finished":
                self._finished.add(message.pid)
                watched.profile = watched.profile or message.profile
            case "step" if message.count > steps_before and self._progress.wanted_steps:
                self._observer.step(message.count, WARM_UP_STEPS + self._progress.wanted_steps)
            case "skipped" if message.text not in watched.skipped_saves:
                watched.skipped_saves.append(message.text)
            case "raised" if self._repeats(message) >= (
                _MAX_CRASHES if "imported" in self._progress.latest else _MAX_EARLY_CRASHES
            ):
                raise self._explain_end(1, self.job.status()[1])
            case "program":
                raise InputError(causes.other_program(message.text, self._guard.obstacle))
            case "overflow" if message.count >= _MAX_OVERFLOWS:
                raise NvmebenchError(
                    f"fp16 overflowed in {message.count} steps, in which the optimizer did not run. Use bf16, or a "
                    "dynamic loss scale (fp16.loss_scale 0)."
                )
            case "refused":
                raise NvmebenchError(message.text)

    def _reply_to(self, message: Message) -> object:
        match message.kind:
            case "scratch":
                return self._real.scratch_for(message)
            case "cache":
                return self._real.is_cache_shared(message)
            case "ram":
                self._ram.count_after_step(self.job.look(), message)
                return self._ram.figures(message.pid, self._started)
        return None

    def _accept(self) -> None:
        connection, _ = self._listener.accept()
        with ExitStack() as closing, suppress(ConnectionError):
            closing.enter_context(connection)
            with connection.makefile("rb") as stream:
                line = stream.readline()
            if line.endswith(b"\n"):  # Otherwise its sender was killed.
                pid, *_ = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
                message = MESSAGE.validate_python({**json.loads(line), "pid": pid})
                if message.kind == "alive":  # It stays open for as long as both ends live.
                    self._selector.register(connection, selectors.EVENT_READ, connection)
                    self._stack.enter_context(closing.pop_all())
                else:
                    self._note(message)
                    connection.sendall(json.dumps(self._reply_to(message)).encode() + b"\n", socket.MSG_NOSIGNAL)

    def _receive(self, seconds: float) -> bool:
        """Whether a process called or ended within that time."""
        ready = self._selector.select(seconds)
        for key, _ in ready:
            if key.data:
                self._selector.unregister(key.data)
                key.data.close()
            else:
                self._accept()
        return bool(ready)

    @property
    def _is_done(self) -> bool:
        """A rank of an earlier start, which the job's script has given up, is not waited for."""
        has_finished = bool(self._finished) and not any(map(psutil.pid_exists, self._started - self._finished))
        return has_finished or self._has_run_to_its_end

    def _count_compiling(self, alive: Sequence[psutil.Process]) -> None:
        before, self._looked_at, used = self._looked_at, time.monotonic(), self.watched.usage
        if used and is_compiling(alive):
            if not used.compile_seconds:
                self._observer.say(COMPILING)
            used.compile_seconds += self._looked_at - before

    def _require_disk(self) -> None:
        if shutil.disk_usage(self._folder.path).free < self._reserved_disk_bytes:
            raise NvmebenchError(
                f"The job was stopped when less than {format_size(self._reserved_disk_bytes)} was left in "
                f"{self._folder.path.parent}, which holds what it writes until that is discarded. Set TMPDIR to a "
                "directory with more room."
            )

    def _explain_end(self, status: int, refused_path: str | None) -> Exception:
        if self._guard.kind == "kernel" and (fault := causes.overlay_fault(self._progress)):
            return _OverlayFault(fault)
        self.watched.config_may_be_the_cause = causes.may_be_the_config(self._progress, status)
        self.watched.crash = causes.own_crash(self._progress, status)
        said, kept = causes.ending(self._progress, status), self._progress.latest.get("kept")
        if path := kept.text if kept else refused_path:
            return NvmebenchError(f"{said} {causes.kept_from(path)}")
        has_other_groups = os.geteuid() and set(os.getgroups()) - {os.getegid()}
        may_be_a_group = self._guard.kind == "kernel" and has_other_groups and status and not self._progress.exception
        return NvmebenchError(f"{said} {causes.OTHER_GROUP}" if may_be_a_group else said)

    def _look(self) -> None:
        job = self.job
        (status, refused_path), alive = job.status(), job.look()
        while self._receive(0):
            pass
        if self._is_done:
            return
        self._count_compiling(alive)
        self._ram.follow(alive)
        if program := self._folder.remote_program():
            raise InputError(causes.remote(program))
        if program := job.unguarded(alive):
            raise InputError(causes.unguarded(program))
        if status == 0 and not self._progress.wanted_steps:
            self._has_run_to_its_end = True
        elif status == 0 and self._inferred and not any(map(psutil.pid_exists, self._started)):
            self._has_run_to_its_end, self.watched.profile = True, self._inferred.profile
        elif status or (status is not None and not alive):  # A script may leave its ranks in the background.
            raise self._explain_end(status, refused_path)
        if seconds := self._activity.hung_seconds(alive, self._guard.timeout_seconds):
            stacks, names = job.stacks(alive), []
            for process in alive:
                with suppress(psutil.Error):
                    names.append(process.name())
            raise NvmebenchError(causes.hang(self._progress, seconds, stacks, names))

    def follow(self) -> None:
        next_look, used = 0.0, self.watched.usage
        while not self._is_done:
            limit_seconds = _STEPPING_LIMIT_SECONDS if self._started else _STARTING_LIMIT_SECONDS
            self._receive(min(max(0.0, next_look - time.monotonic()), limit_seconds))
            self._ram.look()
            self._require_disk()
            if used:
                used.read(self.watched.rank_pids)
                used.enforce()
            if time.monotonic() >= next_look:
                self._look()
                next_look = time.monotonic() + (_STEPPING_LOOK_SECONDS if self._started else _STARTING_LOOK_SECONDS)


def _watch(
    command: Sequence[str], steps: int | None, guard: Guard, observer: Observer, trial: TrialSetup | None
) -> Watched:
    with ExitStack() as stack:
        watcher = _Watcher(stack, steps, guard, observer, trial)
        watched = watcher.watched
        try:
            try:
                watcher.job.start(guard.kind, command, trial.env if trial else os.environ)
            except GuardUnavailable as error:
                raise _OverlayFault(str(error)) from None
            except OSError as error:
                raise cannot_start(command, error, "profile") from None
            if trial and trial.shared_folder:
                watcher.job.share(trial.shared_folder)
            watcher.follow()
        except NvmebenchError as error:
            if not trial or isinstance(error, DriveInUse):
                raise
            watched.failure = error
            watched.config_may_be_the_cause |= isinstance(error, OutOfRam)
        finally:
            stuck = watcher.job.end()
            seen = f"Processes {', '.join(map(str, stuck))} were killed, but still wait in the kernel."
            finding = Finding("warning", "job", seen, "See `dmesg` for a stuck device.", code="process-stuck")
            if stuck:
                observer.warn(finding)
        if stuck and trial:
            raise NvmebenchError("The last launch still holds its RAM, so the job is not launched again.")
        watched.output = watcher.job.output.decode(errors="replace")
    return watched


def watch_job(
    command: Sequence[str], steps: int | None, guard: Guard, observer: Observer, trial: TrialSetup | None = None
) -> Watched:
    """However it ends, the job's processes and all that they wrote are gone afterwards.

    Without `steps`, the job runs to its end and its saves are real. A trial's failure is returned, with what was seen
    until then.
    """
    try:
        return _watch(command, steps, guard, observer, trial)
    except _OverlayFault as fault:
        guard.fall_back(Redaction(command, os.environ).text(str(fault)))
        observer.say(f"The job is launched again. {guard}")
        return _watch(command, steps, guard, observer, trial)
