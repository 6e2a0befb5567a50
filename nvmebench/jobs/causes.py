"""Why a launch failed, in plain words."""

import errno
import re
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from nvmebench.jobs.launch_folder import Frame
from nvmebench.jobs.messages import WARM_UP_STEPS, Message
from nvmebench.units import counted, format_duration

_MAX_QUOTED_CHARACTERS = 600
_RUNTIME = "/nvmebench/runtime/"
_LIBRARY_PLACES = ("/site-packages/", "/dist-packages/", "/lib/python", "/nvmebench/jobs/", _RUNTIME, "<")
_LAUNCHER_PLACES = ("/deepspeed/launcher/", "/torch/distributed/run.py", "/accelerate/commands/")
_CHECK = "`nvmebench check CONFIG --model MODEL` gives a value that works."
OTHER_GROUP = (
    'If it says "Value too large for defined data type", the job changed a file of another group, which the kernel '
    "guard cannot copy. Run `newgrp` with that group first."
)
# By a part of the exception. These say nothing about the job's code or its config.
_SHORTAGES = {
    "No space left": "The disk is full. Free some space.",
    "mlock": "It could not lock its buffers. Raise the memlock limit with `ulimit -l`.",
    "is_pinned(buf)": "This DeepSpeed cannot pin its swap buffers without a GPU. Use a GPU, or upgrade DeepSpeed.",
    "out of memory": "It ran out of memory. Use a smaller model or batch, or offload more.",
}
# By a part of the exception, or of the path and function that raised it.
_REMEDIES = {
    **_SHORTAGES,
    "Not enough swap in buffers": f"offload_param.buffer_count is too small. {_CHECK}",
    "Not enough buffers": f"offload_param.buffer_count is too small. {_CHECK}",
    "More elements": f"offload_param.buffer_size is too small. {_CHECK}",
    "train_batch_size is not equal": "Remove train_batch_size from the config, so that DeepSpeed derives it.",
    "swap_tensor/": "That is in DeepSpeed's swapping: `nvmebench check CONFIG --model MODEL` may name the key.",
    "op_builder/": "DeepSpeed could not build an operator: `nvmebench doctor` says what is missing.",
    "deepspeed/runtime/config": "DeepSpeed rejects the config: `nvmebench check CONFIG` says what to change.",
}
_WAITS = {
    "file_baton": "It waits for the lock of an operator's build, which may be stale: `nvmebench doctor` finds those.",
    "swap_tensor/": "It waits for a transfer. DeepSpeed before 0.18.4 can deadlock there with a recent torch, so "
    "upgrade it; otherwise see `dmesg` for a stuck drive.",
    "rendezvous": "It waits for the other ranks to join. Start them all, with the same address and port.",
    "distributed_c10d": "It waits for other ranks.",
}


@dataclass
class Progress:
    """What the job's processes have told so far."""

    wanted_steps: int
    latest: dict[str, Message] = field(default_factory=dict)
    # The first, since the others often follow from it.
    exception: Message | None = None

    def add(self, message: Message) -> None:
        self.latest[message.kind] = message
        if message.kind == "raised" and not self.exception:
            self.exception = message

    def count(self, kind: str) -> int:
        return self.latest[kind].count if kind in self.latest else 0

    def __str__(self) -> str:
        if "step" in self.latest:
            return f"after {counted(self.count('step'), 'step')}"
        if "started" in self.latest:
            return "before its first step ended"
        return "while DeepSpeed was starting" if "configured" in self.latest else "before it started DeepSpeed"


def _place(frames: Sequence[Frame]) -> str:
    """The innermost frame, and the user's own line that led there."""
    frames = [frame for frame in frames if _RUNTIME not in frame[0]]
    own = [frame for frame in frames if not any(part in frame[0] for part in _LIBRARY_PLACES)]
    shown = dict.fromkeys([*frames[:1], *own[:1]])
    return ", called from ".join(f"{file}:{line} ({function})" for file, line, function in shown)


def _matching(advice: Mapping[str, str], text: str) -> str:
    return next((said for part, said in advice.items() if part in text), "")


def _is_launcher(frames: Sequence[Frame]) -> bool:
    return any(part in file for file, _, _ in frames for part in _LAUNCHER_PLACES)


def _signal_cause(number: int) -> str:
    name = f"signal {number} ({signal.strsignal(number)})"
    if number == signal.SIGKILL:
        return f"It was killed by {name}, which is how the kernel ends a job that runs out of RAM. See `dmesg`."
    return f"It was ended by {name}. Its own output above may say why."


def _clean_end(progress: Progress) -> str:
    steps, needed = progress.count("step"), WARM_UP_STEPS + progress.wanted_steps
    if "started" not in progress.latest:
        did = "imported DeepSpeed, but never called deepspeed.initialize" if "imported" in progress.latest else ""
        return (
            f"The command ended without starting DeepSpeed: it {did or 'never imported it'}. Give the launch line "
            "that turns DeepSpeed on, with its flag or config."
        )
    if not steps and progress.count("passes"):
        overflows = progress.count("overflow")
        why = f"fp16 overflowed in all {overflows}" if overflows else "it has an optimizer, which never stepped"
        return (
            f"The job ended without a step: {why}. Let it train for longer, or for inference leave the optimizer out."
        )
    fewer = f", or give --steps {steps - WARM_UP_STEPS}" if steps > WARM_UP_STEPS else ""
    return (
        f"The job ended {progress}, and a profile needs {needed}: {WARM_UP_STEPS} to warm up and "
        f"{progress.wanted_steps} to time. Let it run for longer{fewer}."
    )


def _was_killed(progress: Progress, status: int) -> bool:
    """The `deepspeed` launcher passes on a rank's -9 as 247, a shell as 137, and torchrun only as text."""
    killed = {-signal.SIGKILL, 128 + signal.SIGKILL, 256 - signal.SIGKILL}
    return status in killed or bool(progress.exception and "SIGKILL" in progress.exception.text)


def own_crash(progress: Progress, status: int) -> str | None:
    """The exception or the signal, in brief. None if the job ran out of something, or if nothing tells the cause."""
    raised = progress.exception
    if _was_killed(progress, status) or (raised and _matching(_SHORTAGES, raised.text + raised.source)):
        return None
    if raised and not _is_launcher(raised.frames):
        is_short_of_buffers = _CHECK in _matching(_REMEDIES, raised.text)
        return (
            None
            if is_short_of_buffers
            else f"{raised.text.strip()[:_MAX_QUOTED_CHARACTERS]} at {_place(raised.frames[:1])}"
        )
    return _signal_cause(-status) if status < 0 else raised.text.strip()[:_MAX_QUOTED_CHARACTERS] if raised else None


def ending(progress: Progress, status: int) -> str:
    """`status` is that of the command, negative for a signal."""
    raised = progress.exception
    if not status and not raised:
        return _clean_end(progress)
    if raised and not _is_launcher(raised.frames):
        remedy = _matching(
            _REMEDIES, " ".join([raised.text, raised.source, *(file for file, _, _ in raised.frames[:3])])
        )
        place = f" at {_place(raised.frames)}" if raised.frames else ""
        remedy = remedy or "Mend that, and run it again."
        return f"The job crashed {progress}{place}: {raised.text.strip().rstrip('.')}. {remedy}"
    if _was_killed(progress, status):
        return f"The job ended {progress}. {_signal_cause(signal.SIGKILL)}"
    if status < 0:
        return f"The job ended {progress}. {_signal_cause(-status)}"
    return f"The command failed {progress}, with exit code {status}. Its own output above should say why."


def may_be_the_config(progress: Progress, status: int) -> bool:
    """Whether it crashed in DeepSpeed, or died with no exception, as on an abort in an operator."""
    raised = progress.exception
    if not raised or _is_launcher(raised.frames):
        return bool(status)
    places = ("/deepspeed/", "/pydantic/")
    return "memory" in raised.text.lower() or any(part in file for file, _, _ in raised.frames[:3] for part in places)


def hang(progress: Progress, seconds: float, stacks: Mapping[int, Sequence[Frame]], programs: Sequence[str]) -> str:
    working = {pid: frames for pid, frames in stacks.items() if frames and not _is_launcher(frames)} or stacks
    places = {
        f"at {_place(frames)}. {_matching(_WAITS, ' '.join(file for file, _, _ in frames))}".strip(): pid
        for pid, frames in working.items()
        if frames
    }
    where = [f"Process {pid} is {place}" for place, pid in places.items()]
    where = where or [f"It is running {', '.join(dict.fromkeys(programs))}."]
    return (
        f"The job seems to hang {progress}: it made no progress for {format_duration(seconds)}, and was stopped. "
        f"{' '.join(where)} If it only needs longer, raise --timeout."
    )


def remote(program: str) -> str:
    return (
        f"The command runs `{program}`, and what that starts can be neither guarded nor stopped from here. Put "
        f"nvmebench after `{program}` and its options, right before python or the launcher, on every node."
    )


def other_program(program: str, obstacle: str) -> str:
    return (
        f"The command runs `{program}`, which could change your files: the kernel guard is not available here "
        f"({obstacle}), and the Python guard reaches only Python. Give the line that starts Python or its launcher "
        "directly, or give --unguarded if that program may write."
    )


def kept_from(path: str) -> str:
    return (
        f"The Python guard refused a write to {path} that it could not divert. If that is the cause, turn that output "
        "off for now, or give --unguarded."
    )


def overlay_fault(progress: Progress) -> str | None:
    """Whether the job crashed on something that only the kernel guard's view of the files cannot do."""
    raised = progress.exception
    found = re.search(r"\[Errno (\d+)\].*", raised.text) if raised else None
    is_of_overlay = found and int(found[1]) in (errno.EXDEV, errno.EROFS, errno.EOVERFLOW, errno.EBUSY)
    return f"in its view of the files, the job met {found[0]}" if found and is_of_overlay else None


def unguarded(program: str) -> str:
    return (
        f"The command started {program} without nvmebench's entry in PYTHONPATH, so it was stopped before it could "
        'touch your checkpoints or swap files. Where it sets the variable, write PYTHONPATH="$PYTHONPATH:yours", and '
        "run Python without -E, -I or -S."
    )
