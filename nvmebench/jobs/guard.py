"""Choosing how a command's trial launches are kept from the user's files, and claiming the drives that they swap to."""

import hashlib
import os
import re
import uuid
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path

from nvmebench.errors import InputError, NvmebenchError
from nvmebench.findings import Finding
from nvmebench.host.activity import claim_drive, is_claimed, load_findings
from nvmebench.host.checks import describe_place, machine_findings, round_trip
from nvmebench.host.drives import describe_drive
from nvmebench.host.gpu import visible_gpus
from nvmebench.host.launchers import is_launched
from nvmebench.host.ranks import RankInfo
from nvmebench.host.scratch import clear_leftovers, scratch_folder
from nvmebench.jobs import causes
from nvmebench.jobs.keeper.starter import GuardKind, GuardUnavailable
from nvmebench.jobs.launch_folder import REMOTE_PROGRAMS, launch_folder
from nvmebench.jobs.processes import JobProcesses
from nvmebench.runtime.environment import HOOK_FOLDER
from nvmebench.runtime.watcher.programs import unguarded_program

_TASKS_ON_NODE = ("LOCAL_WORLD_SIZE", "SLURM_STEP_TASKS_PER_NODE", "OMPI_COMM_WORLD_LOCAL_SIZE")
_NODE_RANK = re.compile(r"--(node|machine)[-_]rank[= ]\d+")
_ALWAYS = (
    "It swaps into a scratch folder under its nvme_path, saves and uploads no checkpoint, and reports to no tracker. "
    "Only the caches of models and compiled operators keep what it adds."
)


def _obstacle(kind: GuardKind) -> str | None:
    """The guard is tried for real, since too much bears on whether it works."""
    with launch_folder({}) as folder:
        job = JobProcesses(folder, keeps_output=True)
        try:
            job.start(kind, (), os.environ)
        except GuardUnavailable as error:
            return str(error)
        except NvmebenchError as error:
            raise NvmebenchError(f"{job.output.decode(errors='replace')}{error}") from None
        finally:
            job.end()
    return None


def _kernel_obstacle() -> str | None:
    counts = (count for name in _TASKS_ON_NODE for count in re.findall(r"(?<![x\d])\d+", os.environ.get(name, "")))
    if any(int(count) > 1 for count in counts):
        return "the node's other ranks have their own nvmebench, and must share memory with this one"
    return _obstacle("kernel")


def _run_id(command: Sequence[str]) -> str:
    """It is the same for all parts of one job, since those may share a drive."""
    line, node_ranks = _NODE_RANK.subn("", " ".join(command))
    if is_launched(srun=True):
        line = " ".join(os.environ.get(name, "") for name in ("SLURM_JOB_ID", "SLURM_STEP_ID", "MASTER_PORT"))
    elif not node_ranks:
        return uuid.uuid4().hex[:16]
    return hashlib.sha256(os.fsencode(line)).hexdigest()[:16]


class Guard:
    """One serves all launches of a command. Making it refuses a command that it cannot guard."""

    def __init__(
        self, command: Sequence[str], *, timeout_seconds: float | None, unguarded: bool, allow_busy: bool
    ) -> None:
        if (program := os.path.basename(command[0])) in REMOTE_PROGRAMS:
            raise InputError(causes.remote(program))
        if not os.path.isfile(os.path.join(HOOK_FOLDER, "sitecustomize.py")):
            raise NvmebenchError(
                f"{HOOK_FOLDER} lacks sitecustomize.py, which guards the job. Install nvmebench again."
            )
        self._command, self._unguarded, self._allow_busy = command, unguarded, allow_busy
        # What was found about each claimed drive's load.
        self._loads: dict[tuple[str, ...], list[Finding]] = {}
        self.timeout_seconds, self.run_id = timeout_seconds, _run_id(command)
        self.kind: GuardKind = "kernel"
        # Why the kernel guard is not used.
        self.obstacle = ""
        self._filters_writes = False
        if obstacle := _kernel_obstacle():
            self.fall_back(obstacle)

    def fall_back(self, obstacle: str) -> None:
        self.obstacle, self.kind = obstacle, "unguarded" if self._unguarded else "python"
        if self.kind == "python":
            if program := unguarded_program(self._command):
                raise InputError(causes.other_program(program, obstacle))
            self._filters_writes = not _obstacle("python")

    def __str__(self) -> str:
        if self.kind == "kernel":
            return f"The kernel guard holds: the job sees your files, but whatever it changes is discarded. {_ALWAYS}"
        if self.kind == "unguarded":
            others = "With --unguarded, other programs and libraries in C, C++ or Rust can change your files."
        elif self._filters_writes:
            others = "Any other write is refused."
        else:
            others = "A library that writes from C, C++ or Rust, other than torch and safetensors, is out of its reach."
        return (
            f"The kernel guard is not available ({self.obstacle}), so the Python guard holds: whatever the job changes "
            f"through Python is discarded. {others} {_ALWAYS}"
        )

    def claim(self, stack: ExitStack, directories: Iterable[Path]) -> list[Finding]:
        """Holds their drives against other runs until `stack` closes. A busy one is refused, or gets a finding."""
        findings = []
        for directory in directories:
            if is_claimed(drive := describe_drive(directory)):
                clear_leftovers(directory)
            else:
                stack.enter_context(claim_drive(directory, drive, self.run_id))
                clear_leftovers(directory, self.run_id)
                self._loads[drive.hardware] = load_findings(directory, drive, allowed=self._allow_busy)
                findings += self._loads[drive.hardware]
        return findings

    def places(self, directories: Iterable[Path], found: Sequence[Finding]) -> list[RankInfo]:
        """Checks and describes directories on claimed drives, for a run to store. They all count as rank 0's."""
        of_machine, gpu, places = machine_findings(), next((gpu.name for gpu in visible_gpus()), None), []
        for directory in dict.fromkeys(directories):
            with scratch_folder(directory, self.run_id) as scratch:
                own = [*self._loads.get(describe_drive(directory).hardware, []), *found, round_trip(scratch)]
            places.append(describe_place(0, directory, of_machine, own, gpu))
        return places
