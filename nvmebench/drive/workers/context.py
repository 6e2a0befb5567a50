"""Getting ready to run in some directories: checks, claims on the drives, scratch folders and a pool of workers."""

import hashlib
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from nvmebench.drive.workers.messages import Assignment, Greeting
from nvmebench.drive.workers.pool import WorkerPool, WorkerSpec
from nvmebench.errors import InputError, NvmebenchError
from nvmebench.findings import Finding
from nvmebench.host.activity import SecondRun, busy_findings, claim_drive, load_findings
from nvmebench.host.checks import describe_place, machine_findings, refuse_errors, round_trip
from nvmebench.host.drives import Drive, describe_drive, require_directory
from nvmebench.host.gpu import job_gpus, visible_gpus
from nvmebench.host.health import read_health
from nvmebench.host.launchers import Launch, current_launch
from nvmebench.host.limits import HUGE_PAGES_VALUE, HUGE_PAGES_VARIABLE, huge_pages_obstacle
from nvmebench.host.ranks import MAX_RANKS, RankInfo
from nvmebench.host.scratch import clear_leftovers, scratch_folder
from nvmebench.observer import Observer
from nvmebench.shell import added_to


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What a command asks of the machine."""

    deepspeed: bool = True
    gpu: bool = False
    gds: bool = False
    # Its ranks may lie on several nodes, under torchrun; and the tasks of one srun are such ranks too.
    cluster: bool = True
    srun: bool = False
    # Its workers can switch between ordinary and huge pages, where the machine allows that.
    huge_pages: bool = False
    # Otherwise a drive that is in use only gets a finding, with the code `busy` or `second-run`.
    refuses_busy: bool = True


@dataclass(frozen=True)
class RunContext:
    places: list[RankInfo]
    pool: WorkerPool
    # Where the number of ranks came from, for the plan.
    ranks_note: str
    launcher: str = ""

    @property
    def folders(self) -> list[Path]:
        """The scratch folders that this process made, in the order of `places`."""
        return [worker.folder for worker in self.pool.workers]


@dataclass(frozen=True)
class _Preparation:
    stack: ExitStack
    directories: Sequence[Path]
    needs: Needs
    run_id: str
    allow_busy: bool
    # Only look: no claim, no scratch folder and no I/O.
    dry_run: bool

    @property
    def environment(self) -> dict[str, str]:
        is_wanted = self.needs.huge_pages and not huge_pages_obstacle()
        return {HUGE_PAGES_VARIABLE: added_to(HUGE_PAGES_VARIABLE, HUGE_PAGES_VALUE)} if is_wanted else {}

    def _claim(self, directory: Path, drive: Drive) -> list[Finding]:
        try:
            with ExitStack() as claim:
                claim.enter_context(claim_drive(directory, drive, self.run_id))
                clear_leftovers(directory, self.run_id)
                self.stack.enter_context(claim.pop_all())
        except SecondRun as error:
            if self.needs.refuses_busy:
                raise
            return [Finding("warning", "busy", str(error), code="second-run")]
        return []

    def workers(self, ranks: Sequence[tuple[int, int]], *, own_gpu: bool = False) -> list[WorkerSpec]:
        """For each (rank, local rank). The directories are dealt out in turn.

        With `own_gpu`, the launcher may have left each rank only its own GPU to see.
        """
        needs = self.needs
        for directory in self.directories:
            require_directory(directory)
        of_machine = machine_findings(need_gpu=needs.gpu, need_gds=needs.gds)
        if needs.deepspeed:
            refuse_errors(of_machine)
        gpus = visible_gpus() if needs.gpu else []
        takes_first_gpu = own_gpu and len(gpus) == 1
        if needs.gpu and not takes_first_gpu and ranks[-1][1] >= len(gpus):
            raise InputError(f"Each rank needs a GPU of its own, and only {len(gpus)} are visible. Use fewer ranks.")
        workers = []
        allow_busy, health_of = self.allow_busy or not needs.refuses_busy, cache(read_health)
        loads: dict[tuple[str, ...], list[Finding]] = {}
        for rank, local_rank in ranks:
            directory = self.directories[local_rank % len(self.directories)]
            index = 0 if takes_first_gpu else local_rank
            gpu = gpus[index] if gpus else None
            folder, drive, found = directory, describe_drive(directory), []
            if not self.dry_run:
                found = self._claim(directory, drive)
                if drive.hardware not in loads:
                    loads[drive.hardware] = load_findings(directory, drive, allowed=allow_busy)
                found += loads[drive.hardware] + busy_findings(gpu.occupation if gpu else None, allowed=allow_busy)
                folder = self.stack.enter_context(scratch_folder(directory, self.run_id))
                found.append(round_trip(folder))
                if needs.deepspeed:
                    refuse_errors(found)
            place = describe_place(rank, directory, of_machine, found, gpu.name if gpu else None, health_of)
            assignment = Assignment(
                gpu=index if gpu else None, counted_device=drive.counted_device, has_huge_pages=bool(self.environment)
            )
            workers.append(WorkerSpec(rank, folder, assignment, Greeting(place=place)))
        return workers

    def local_workers(self, asked: int | None) -> tuple[list[WorkerSpec], str]:
        count, note = _count_local_ranks(asked, len(self.directories))
        return self.workers([(rank, rank) for rank in range(count)]), note

    def launched_worker(self, launch: Launch, asked: int | None) -> WorkerSpec:
        """A rank that fails its checks joins all the same, so that no other is left waiting."""
        try:
            if asked not in (None, launch.size):
                raise InputError(
                    f"{launch.name} started {launch.size} ranks but --ranks is {asked}. "
                    "Start one process for each rank, and leave --ranks out."
                )
            return self.workers([(launch.rank, launch.local_rank)], own_gpu=launch.binds_gpus)[0]
        except NvmebenchError as error:
            failure = f"Rank {launch.rank} failed its checks: {error}"
            return WorkerSpec(launch.rank, Path.cwd(), greeting=Greeting(failure=failure))


def _count_local_ranks(asked: int | None, directories: int) -> tuple[int, str]:
    if asked is None:
        gpus = len(job_gpus())
        if directories > max(1, gpus):
            return directories, "one for each directory"
        return (gpus, "one for each visible GPU") if gpus else (1, "no GPU is visible")
    if not directories <= asked <= MAX_RANKS:
        raise InputError(f"--ranks must be from {directories}, one for each directory, to {MAX_RANKS}; got {asked}.")
    return asked, "as asked"


def _places(greetings: Sequence[Greeting]) -> list[RankInfo]:
    for greeting in greetings:
        if greeting.failure:
            raise NvmebenchError(greeting.failure)
    return [greeting.place for greeting in greetings if greeting.place]


@contextmanager
def open_context(
    directories: Sequence[Path],
    ranks: int | None,
    needs: Needs,
    observer: Observer,
    *,
    allow_busy: bool = False,
    dry_run: bool = False,
) -> Iterator[RunContext | None]:
    """Under a launcher, ranks other than 0 do their share of the run in here, and then yield None."""
    launch = current_launch(srun=needs.srun)
    if launch and not needs.cluster:
        raise InputError(f"This command runs on one machine. Run it without {launch.name}.")
    if not directories:
        raise InputError("No directory was given. Give one on the drive to measure.")
    run_id = hashlib.sha256(launch.job.encode()).hexdigest() if launch else uuid.uuid4().hex
    with ExitStack() as stack:
        preparation = _Preparation(stack, directories, needs, run_id[:16], allow_busy, dry_run)
        if launch is None:
            workers, note = preparation.local_workers(ranks)
            pool = stack.enter_context(WorkerPool(workers, observer, env=preparation.environment))
        else:
            note = f"started by {launch.name}"
            worker, env = preparation.launched_worker(launch, ranks), {**preparation.environment, **launch.env}
            pool = stack.enter_context(WorkerPool([worker], observer, launch.size, env))
            if launch.rank:
                pool.follow()
                yield None
                return
        try:
            places = _places(pool.greet() if launch else [worker.greeting for worker in pool.workers])
            pool.names = {place.rank: f"{place.host}:{place.path}" for place in places}
            yield RunContext(places, pool, note, launch.name if launch else "")
        except NvmebenchError as error:
            pool.finish(str(error))
            raise
        pool.finish()
