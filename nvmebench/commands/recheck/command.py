"""The steps of `recheck`: read what a stored run measured, and measure the same, as a sweep's stream does."""

import socket
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

from nvmebench.aio_setting import Setting
from nvmebench.commands.options import RecheckOptions
from nvmebench.commands.recheck.conclusion import BUSY_CODES, Judgement, conclude, missing_huge_pages
from nvmebench.commands.recheck.plan import RecheckPlan, RecheckResult, Reference
from nvmebench.commands.recheck.speeds import MIN_ROUNDS, STAGE, by_drive, drive_speeds, whole_rounds
from nvmebench.commands.sweep.command import SWEEP
from nvmebench.commands.tune.command import TUNE
from nvmebench.drive import sustained
from nvmebench.drive.best import LASTING_UNKNOWN
from nvmebench.drive.drive_limit import (
    PROBE_BYTES,
    LimitProbes,
    describe_limit,
    read_limit,
    steady_speeds,
    unprobed_findings,
)
from nvmebench.drive.drops import since_last_drop
from nvmebench.drive.job_scale import TENSOR_BYTES
from nvmebench.drive.plan import DEFAULT_SECONDS, AioPlan, Limits, TransferCosts
from nvmebench.drive.planning import free_disk_bytes, padding_bytes, require_room
from nvmebench.drive.sampler import aio_sampler, claim_drives
from nvmebench.drive.sizing import SMALL_PASS_BYTES, stream_size
from nvmebench.drive.sustained import lasting_samples, read_back_requests, round_requests
from nvmebench.drive.workers.context import Needs, RunContext
from nvmebench.errors import InputError, NvmebenchError
from nvmebench.flags import with_keywords
from nvmebench.host.drives import describe_drive
from nvmebench.host.launchers import is_launched
from nvmebench.host.limits import gives_huge_pages
from nvmebench.host.ranks import RankInfo
from nvmebench.observer import Observer
from nvmebench.runs.active import ActiveRun, RunResult, start_run
from nvmebench.runs.folder import find_run, kind_of, open_run
from nvmebench.runs.run import Conclusion, Kind
from nvmebench.search.budget import UNLIMITED, Budget
from nvmebench.search.samples import Request, Sample, SampleSize, Stream, in_stages
from nvmebench.search.session import Session
from nvmebench.units import GIB, counted, format_size

# The rounds before the first look. Those on a limited drive vary less, and take longer.
_ROUNDS, _LONG_ROUNDS = 12, 6
# A round of small passes is repeated, as far as all rounds together write no more than this to a drive.
_SMALL_ROUNDS_BYTES = 2 * GIB
# A drive that slowed down for the reference gets this many times the bytes that it took then to do so again.
_LEAD_IN_STAGE, _LEAD_IN_RATIO = "lead-in", 1.5
_MAX_TRIALS_EACH = 3
# How often each file is read before the rounds.
_FIRST_READS = 3
# With more, the verdict would be on the survivors alone.
_FORGIVEN_FAILURES = 1
_NEW_STREAM = Stream(0.65, 0.15)
# A stream stops by the clock, and may take so many times the reference's passes in case the limit was raised.
_STREAM_ROOM = 2


def first_rounds(*, streams: bool) -> int:
    return _LONG_ROUNDS if streams else _ROUNDS


def _sample_size(session: Session, costs: TransferCosts, plan: RecheckPlan) -> SampleSize:
    """The reference's, unless the drive has a limit that the reference did not know of."""
    reference, setting = plan.reference, Setting.from_key(plan.baseline)
    size = SampleSize(
        reference.size_bytes, reference.repeats, reference.stream, reference.on_huge_pages, reference.file_sets
    )
    if size.stream:
        return replace(size, repeats={op: _STREAM_ROOM * passes for op, passes in size.repeats.items()})
    session.begin("Looking for a limit", 0)
    probe_bytes = max(PROBE_BYTES, min(SMALL_PASS_BYTES, size.size_bytes))
    LimitProbes(session, costs, setting.on_libaio).run(setting.block_size, probe_bytes)
    limit = read_limit(session.samples, plan.workload, plan.ranks)
    if not limit:
        return size
    session.observer.say(describe_limit(limit))
    speeds, _ = steady_speeds(session.samples)
    streams = stream_size(_NEW_STREAM, size.size_bytes, costs, limit, speeds)
    return replace(size, repeats=streams.repeats, stream=streams.stream)


def _take(session: Session, requests: Sequence[Request]) -> list[Sample]:
    taken = session.take_all(requests)
    failures = sum(bool(sample.error) for sample in session.samples if sample.request.stage != "calibrate")
    if taken and (taken[-1].wrong_data or failures > _FORGIVEN_FAILURES):
        raise NvmebenchError(f"{requests[0].key} no longer works here: {taken[-1].error} Run `nvmebench doctor`.")
    return taken


def _use_new_files(session: Session, size: SampleSize, plan: RecheckPlan) -> None:
    """The first reads of new files can be slower, and a sweep's stream comes long after those."""
    if size.file_sets > 1 and not size.stream and "read" in session.weights:
        session.begin("Writing the files", 0)
        every_file = replace(size, repeats={"read": _FIRST_READS * size.file_sets})
        _take(session, round_requests(session, every_file, plan.baseline, _LEAD_IN_STAGE, 0)[-1:])


def _lead_in(session: Session, size: SampleSize, plan: RecheckPlan) -> None:
    """Fill the write cache or spend the credit, until the drive is as slow as it was for the reference."""
    reference, number = plan.reference, 0
    if reference.slowed_after_bytes is None:
        return
    session.begin("Writing until the drive slows down, as it did for the reference", 0)
    share = plan.ranks / sum(drive.ranks for drive in reference.drives)
    most = {
        op: share * sum(median(drive.speeds[op]) for drive in reference.drives) * (1 + plan.tolerance_percent / 100)
        for op in session.weights
    }
    moved_bytes = 0
    while moved_bytes < _LEAD_IN_RATIO * share * reference.slowed_after_bytes:
        taken = _take(session, round_requests(session, size, plan.baseline, _LEAD_IN_STAGE, number))
        if all(not sample.error and sample.bytes_per_second <= most[sample.request.op] for sample in taken):
            return
        moved_bytes, number = moved_bytes + max(taken[0].written_bytes, taken[0].moved_bytes), number + 1


def take_rounds(session: Session, costs: TransferCosts, plan: RecheckPlan, is_open: Callable[[], bool]) -> None:
    """If the verdict `is_open` after the first rounds, as many again follow."""
    size = _sample_size(session, costs, plan)
    # The probes are sized by the budget. What follows has a fixed length.
    session.budget = UNLIMITED
    _use_new_files(session, size, plan)
    _lead_in(session, size, plan)
    first, trial_bytes = first_rounds(streams=bool(size.stream)), session.costs.of_trial(size).written_bytes
    fitting = _SMALL_ROUNDS_BYTES * plan.limits.drives // (2 * first * trial_bytes) if trial_bytes else _MAX_TRIALS_EACH
    trials = 1 if size.stream else int(max(1, min(_MAX_TRIALS_EACH, fitting)))
    for number in range(2 * first):
        if number == first and not is_open():
            break
        requests = round_requests(session, size, plan.baseline, STAGE, number) * trials
        if number % first == 0:
            session.begin("Measuring again" if number else "Measuring", first * len(requests))
        _take(session, requests)
    session.end()
    _take(session, read_back_requests(session, costs, size, plan.baseline))


RECHECK = Kind[RecheckPlan, RecheckResult](
    name="recheck",
    plan_type=RecheckPlan,
    could_have_taken=lambda plan, sample: sample.request.op in plan.workload.weights,
    conclude=conclude,
    report="nvmebench.commands.recheck.report:report",
    default_budget=lambda plan: Budget(DEFAULT_SECONDS, _SMALL_ROUNDS_BYTES * plan.limits.drives),
)
_KINDS: dict[str, Kind[Any, Any]] = {kind.name: kind for kind in (SWEEP, TUNE, RECHECK)}
# The oldest stored runs have no codes, so their busy drive is known by the key.
_WARNING_CODES = (
    *BUSY_CODES,
    "busy-cpus",
    "counters-disagree",
    "two-modes",
    "above-drive-limit",
    "other-pages",
    LASTING_UNKNOWN,
)


def _samples_of_chosen(conclusion: Conclusion[Any, Any]) -> Sequence[Sample]:
    """Those that its reported speeds come from."""
    run, confirmation = conclusion.run, conclusion.confirmation
    ops = list(run.plan.workload.weights)
    if run.plan.kind == RECHECK.name:
        rounds = whole_rounds(in_stages(run.samples, STAGE), ops)
        if len(rounds) < MIN_ROUNDS:
            earlier = run.plan.reference.run
            raise InputError(f"{run.folder} measured too little to be a reference. Give an earlier run: {earlier}.")
        return [sample for own in rounds for sample in own]
    if confirmation is None:
        fix = run.plan.resume_advice(run.folder) or "Sweep again."
        raise InputError(f"{run.folder} is unconfirmed, so its leader's speed is probably too high. {fix}")
    lasting = lasting_samples(since_last_drop(run.samples), conclusion.best.key)
    if whole_rounds(lasting, ops):
        return lasting
    return confirmation.of_side("challenger" if conclusion.best.verdict == "improved" else "baseline")


def read_reference(path: Path) -> tuple[Reference, AioPlan, str]:
    """With the run's plan, and the key of its chosen setting."""
    folder = find_run(path)
    if (kind := kind_of(folder)) not in _KINDS:
        raise InputError(
            f"{folder} is a run of `{kind}`, which has no confirmed speeds of a drive. "
            "Give a run of `sweep`, `tune` or `recheck`."
        )
    run = open_run(_KINDS[kind], folder)
    if not run.places:
        raise InputError(f"{folder} is damaged: it does not say where it ran. Restore it, or sweep again.")
    conclusion, plan, ops = run.conclude(), run.plan, list(run.plan.workload.weights)
    samples = _samples_of_chosen(conclusion)
    first, obstacle = samples[0].request, run.places[0].huge_pages_obstacle
    repeats = {sample.request.op: sample.request.repeats for sample in samples}
    if first.stage == sustained.STAGE and not first.stream:  # A long stream has many passes in a sample.
        repeats = {op: max(1, min(passes, TENSOR_BYTES // first.size_bytes)) for op, passes in repeats.items()}
    is_recheck = kind == RECHECK.name
    places = run.places
    lacked_pages = is_recheck and any(missing_huge_pages(plan, samples, place) for place in places)
    if is_recheck and plan.reference.stream:  # Its own have room added, which must not add up over a series.
        repeats = plan.reference.repeats
    is_unprobed = any(finding.severity == "warning" for finding in unprobed_findings(run.samples, ops))
    warned = (f for f in conclusion.best.findings if f.code in _WARNING_CODES or f.key == "busy")
    reference = Reference(
        run=str(folder.absolute()),
        created=plan.created,
        drives=tuple(drive_speeds(samples, run.places, ops)),
        size_bytes=first.size_bytes,
        repeats=repeats,
        stream=first.stream,
        on_huge_pages=first.huge_pages or (not is_recheck and gives_huge_pages(obstacle)),
        file_sets=first.file_sets,
        is_padded=bool(plan.limits.padding_bytes),
        slowed_after_bytes=plan.reference.slowed_after_bytes if is_recheck else conclusion.best.slowed_after_bytes,
        got_huge_pages=first.huge_pages and not lacked_pages,
        is_of_slowest=bool(first.stream) and not is_recheck and len(by_drive(places)) > 1,
        resolution=median(sample.resolution for sample in samples),
        looked_for_limit=bool(first.stream or first.drops) or not is_unprobed,
        warnings=tuple(warned),
    )
    return reference, plan, first.key


def _directories_and_ranks(reference: Reference, given: Sequence[Path]) -> tuple[Sequence[Path], int | None]:
    """Each drive gets as many ranks as it had. Under a launcher, the ranks are the launcher's to choose."""
    hosts = [drive.place.host for drive in reference.drives]
    host = socket.gethostname() if socket.gethostname() in hosts else hosts[0]
    own = [drive for drive in reference.drives if drive.place.host == host]
    directories = given or [Path(drive.place.path) for drive in own]
    count = len({describe_drive(directory).hardware for directory in directories})
    ranks = sum(drive.ranks for drive in own) if count == len(own) else count * own[0].ranks
    if ranks < len(directories):
        raise InputError("Some of these directories are on one drive, and would slow each other. Give one for each.")
    return directories, None if is_launched(srun=True) else ranks


def _require_same_load(reference: Reference, places: Sequence[RankInfo], launcher: str) -> None:
    for sharing in by_drive(places):
        if not reference.counterpart(sharing[0], len(sharing)):
            wanted = counted(reference.drives[0].ranks, "rank")
            fix = f"Have {launcher} start {wanted} for each drive" if launcher else "Give as many drives as it had"
            raise InputError(
                f"The reference had {wanted} on a drive, and {sharing[0].host}:{sharing[0].path} would have "
                f"{len(sharing)}, so their speeds would not compare. {fix}."
            )


def _require_disk(plan: RecheckPlan, places: Sequence[RankInfo]) -> None:
    needed = plan.reference.file_sets * plan.workload.footprint_bytes(plan.reference.size_bytes)
    if needed > (free := free_disk_bytes(places)):
        raise InputError(
            f"The reference was measured on {format_size(needed)} of files for each rank, and there is room for "
            f"{format_size(free)}. Free some space, or sweep again for a new reference."
        )


def _describe(plan: RecheckPlan) -> str:
    reference = plan.reference
    rounds = first_rounds(streams=bool(reference.stream))
    files = plan.ranks * reference.file_sets * plan.workload.footprint_bytes(reference.size_bytes)
    each = plan.ranks * reference.repeats.get("write", 0) * plan.workload.pass_bytes("write", reference.size_bytes)
    written = files + rounds * each + ((reference.slowed_after_bytes or 0) if each else 0)
    pages = "huge" if reference.on_huge_pages else "ordinary"
    return (
        f"Against   {reference.run}, of {reference.created[:10]}\n"
        f"Setting   {Setting.from_key(plan.baseline)}, on {pages} pages\n"
        f"Workload  {plan.workload.describe()}, in passes of {format_size(reference.size_bytes)}\n"
        f"Measures  {rounds} rounds over {format_size(files)} of files, and as many again if those leave it open\n"
        f"Writes    about {format_size(written)} for the first rounds"
    )


def _measure(run: ActiveRun[RecheckPlan, RecheckResult], plan: RecheckPlan, context: RunContext) -> None:
    has_several_drives = len(by_drive(context.places)) > 1
    sampler = aio_sampler(
        context,
        plan,
        "nvmebench.commands.recheck.child:RecheckService",
        ordinary_pages=not plan.reference.on_huge_pages,
        unbroken_stage=STAGE,
        streams_alone=lambda request: request.stage == STAGE and has_several_drives,
    )
    session = sampler.session_in(run)

    def is_open() -> bool:
        return any(host.verdict == "inconclusive" for host in Judgement(plan, context.places, session.samples).hosts)

    take_rounds(session, TransferCosts(plan.workload, plan.ranks), plan, is_open)


def recheck(options: RecheckOptions, observer: Observer) -> RunResult[RecheckPlan, RecheckResult] | None:
    """Measure a stored run's chosen setting again. `tolerance` is in percent; `directories` default to the run's.

    Under torchrun or srun, ranks other than 0 take part and return None.
    """
    reference, before, key = read_reference(options.run)
    directories, ranks = _directories_and_ranks(reference, options.directories)
    on_gds = Setting.from_key(key).use_gds
    needs = Needs(
        gpu=before.device == "cuda", gds=on_gds, srun=True, huge_pages=reference.on_huge_pages, refuses_busy=False
    )
    with start_run(RECHECK, options, observer) as run:
        context = claim_drives(run, directories, ranks, needs, allow_busy=options.allow_busy)
        if context is None:
            return None
        places = context.places
        _require_same_load(reference, places, context.launcher)
        stopping = ("second-run",) if options.allow_busy else ("second-run", "busy")
        busy = [f"{p.host}: {found.seen}" for p in places for found in p.findings if found.code in stopping]
        paths = tuple(dict.fromkeys(Path(place.path) for place in places))
        padding = padding_bytes(places, before.limits.io_bytes)
        plan = RecheckPlan(
            **run.plan_fields(options.with_values(run=Path(reference.run), directories=paths)),
            baseline=key,
            settings=(key,),
            workload=before.workload,
            limits=Limits(reference.size_bytes, len(by_drive(places)), reference.size_bytes, padding_bytes=padding),
            device=before.device,
            job_paths=before.job_paths,
            engine="gds" if on_gds else "aio",
            reference=reference,
            tolerance_percent=options.tolerance,
            skipped_because=f"Nothing was measured. {' '.join(dict.fromkeys(busy))}" if busy else "",
        )
        if not busy:
            require_room(before.workload, places, reference.size_bytes)
            _require_disk(plan, places)
            observer.say(_describe(plan))
        run.begin(plan)
        if not busy:
            _measure(run, plan, context)
        return run.publish()


recheck_run = with_keywords("recheck_run", recheck, RecheckOptions, "run", "directories")
