"""Taking possession of the directories: checks, claims, scratch folders and the ranks that work in them."""

import hashlib
import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from pydantic import TypeAdapter

from nvmebench.errors import InputError, NvmebenchError
from nvmebench.findings import Finding, errors_in
from nvmebench.host.activity import claim_drive, sustained_load
from nvmebench.host.doctor import directory_findings, machine_findings, round_trip
from nvmebench.host.drives import describe_drive, require_directory
from nvmebench.host.gpu import visible_gpus
from nvmebench.host.place import Place, describe_place
from nvmebench.measure.scratch import clear_leftovers, scratch_folder
from nvmebench.measure.team import Member, Team
from nvmebench.observer import Observer

_MOST_RANKS = 256


@dataclass(frozen=True)
class Needs:
    gpu: bool = False
    gds: bool = False
    deepspeed: bool = True
    allow_busy: bool = False
    # Only look: no claim, no scratch folder and no I/O.
    dry_run: bool = False


@dataclass(frozen=True)
class Site:
    places: list[Place]
    # The ranks that this process started.
    members: list[Member]
    team: Team
    # Where the number of ranks came from, for the plan.
    ranks_note: str


def _cluster() -> tuple[int, int, int] | None:
    """(rank, local rank, size) under torchrun."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    return int(os.environ["RANK"]), int(os.environ["LOCAL_RANK"]), int(os.environ["WORLD_SIZE"])


def _refuse(findings: Sequence[Finding]) -> None:
    problems = errors_in(findings)
    if problems:
        # Several symptoms of one missing package share a fix.
        fixes = dict.fromkeys(problem.fix for problem in problems)
        raise NvmebenchError(" ".join([*(problem.seen for problem in problems), *fixes]))


def refuse_busy(seen: str | None, needs: Needs) -> list[Finding]:
    if seen and not needs.allow_busy:
        raise NvmebenchError(
            f"{seen}. Measuring now would slow that work down and give wrong speeds. "
            "Wait for it to end, or pass --allow-busy."
        )
    return [Finding("warning", "busy", f"{seen}.", "Measure again when it is idle.")] if seen else []


def _settle(
    stack: ExitStack, ranks: Sequence[tuple[int, int]], directories: Sequence[Path], needs: Needs
) -> list[Member]:
    """Check and prepare a place for each (rank, local rank)."""
    for directory in directories:
        require_directory(directory)
    findings = machine_findings(need_gpu=needs.gpu, need_gds=needs.gds)
    if needs.deepspeed:
        _refuse(findings)
    gpus = visible_gpus() if needs.gpu else []
    if needs.gpu and ranks[-1][1] >= len(gpus):
        raise InputError(f"Each rank needs a GPU of its own, and only {len(gpus)} are visible. Use fewer ranks.")

    shared = "/".join(os.environ.get(name, "") for name in ("TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT"))
    run_id = hashlib.sha256(shared.encode()).hexdigest()[:16] if _cluster() else uuid.uuid4().hex[:16]
    members = []
    loads: dict[tuple[str, ...], list[Finding]] = {}
    for rank, local_rank in ranks:
        directory = directories[local_rank % len(directories)]
        folder, found = directory, []
        drive = describe_drive(directory)
        if not needs.dry_run:
            stack.enter_context(claim_drive(directory, drive, run_id))
            clear_leftovers(directory, run_id)
            drive = describe_drive(directory)
            if drive.hardware not in loads:
                load = sustained_load(drive)
                loads[drive.hardware] = refuse_busy(load and f"The drive behind {directory} is busy: {load}", needs)
            found = loads[drive.hardware] + refuse_busy(gpus[local_rank].occupation if gpus else None, needs)
            folder = stack.enter_context(scratch_folder(directory, run_id))
            found.append(round_trip(folder))
            if needs.deepspeed:
                _refuse(found)
        found = findings + directory_findings(directory, drive) + found
        place = describe_place(rank, directory, drive, found, gpus[local_rank].name if gpus else None)
        options = {"gpu": local_rank if needs.gpu else None, "counted_device": drive.counted_device}
        members.append(Member(rank, folder, options, {"place": asdict(place)}))
    return members


def _local_ranks(asked: int | None, directories: int) -> tuple[int, str]:
    if asked is None:
        gpus = len(visible_gpus())
        if directories > max(1, gpus):
            return directories, "one for each directory"
        return (gpus, "one for each visible GPU") if gpus else (1, "no GPU is visible")
    if not directories <= asked <= _MOST_RANKS:
        raise InputError(f"--ranks must be from {directories}, one for each directory, to {_MOST_RANKS}; got {asked}.")
    return asked, "as asked"


@contextmanager
def open_site(
    directories: Sequence[Path], ranks: int | None, needs: Needs, observer: Observer
) -> Iterator[Site | None]:
    """Under torchrun, ranks other than 0 do their share of the run in here, and then yield None."""
    if not directories:
        raise InputError("No directory was given. Give one on the drive to measure.")
    cluster = _cluster()
    with ExitStack() as stack:
        if cluster is None:
            count, note = _local_ranks(ranks, len(directories))
            members = _settle(stack, [(rank, rank) for rank in range(count)], directories, needs)
            team = stack.enter_context(Team(members, observer))
        else:
            rank, local_rank, size = cluster
            note = "started by torchrun"
            try:
                if ranks not in (None, size):
                    raise InputError(f"torchrun started {size} ranks but --ranks is {ranks}. Leave --ranks out.")
                members = _settle(stack, [(rank, local_rank)], directories, needs)
            except NvmebenchError as error:  # Join all the same, so that no other rank is left waiting.
                members = [Member(rank, Path.cwd(), greeting={"failure": f"Rank {rank} failed its checks: {error}"})]
            team = stack.enter_context(Team(members, observer, size))
            if rank:
                team.follow()
                yield None
                return
        try:
            greetings = team.greet() if cluster else [dict(member.greeting) for member in members]
            failures = [greeting["failure"] for greeting in greetings if "failure" in greeting]
            if failures:
                raise NvmebenchError(failures[0])
            places = TypeAdapter(list[Place]).validate_python([greeting["place"] for greeting in greetings])
            team.names = {place.rank: f"{place.host}:{place.path}" for place in places}
            yield Site(places, members, team, note)
        except NvmebenchError as error:
            team.finish(str(error))
            raise
        team.finish()
