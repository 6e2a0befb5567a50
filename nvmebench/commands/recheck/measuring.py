"""Taking a recheck's samples: the reference's own kind, in one new process after another."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from nvmebench.commands.recheck.plan import RecheckPlan
from nvmebench.commands.recheck.speeds import STAGE, by_drive
from nvmebench.drive.drive_limit import PROBE_BYTES, LimitProbes, describe_limit, read_limit, steady_speeds
from nvmebench.drive.messages import Measure
from nvmebench.drive.sampler import AioSampler
from nvmebench.drive.sizing import SMALL_PASS_BYTES
from nvmebench.drive.stream_sizing import stream_size
from nvmebench.drive.transfers.plan import TransferCosts
from nvmebench.errors import NvmebenchError
from nvmebench.search.budget import Budget
from nvmebench.search.samples import Request, SampleSize, Stream
from nvmebench.search.session import Session
from nvmebench.settings import Setting
from nvmebench.units import GIB
from nvmebench.workers.context import RunContext

# What a recheck writes to one drive, unless its fewest processes need more.
WRITTEN_BYTES = 2 * GIB
# The processes before the first look. Streams vary less and take longer, and so does starting CUDA.
_PROCESSES, _LONG_PROCESSES = 12, 6
_MAX_TRIALS_EACH = 3
# With more, the verdict would be on the survivors alone.
_FORGIVEN_FAILURES = 1
_NEW_STREAM = Stream(0.65, 0.15)
# A stream stops by the clock, and may take so many times the reference's passes in case the limit was raised.
_STREAM_ROOM = 2
# Each rank's value, in the order of the ranks.
RANK_NOTES = ("busy_cpus", "huge_bytes")


class RecheckSampler(AioSampler):
    service = "nvmebench.commands.recheck.child:RecheckService"

    def __init__(self, context: RunContext, costs: TransferCosts, plan: RecheckPlan) -> None:
        super().__init__(context, costs, plan, ordinary_pages=not plan.reference.on_huge_pages)
        self._has_several_drives = len(by_drive(context.places)) > 1

    def command(self, request: Request) -> Measure:
        alone = request.stage == STAGE and self._has_several_drives
        return super().command(request).model_copy(update={"streams_alone": alone})

    def notes(self, of_ranks: Sequence[dict[str, str]]) -> dict[str, str]:
        each = {name: " ".join(notes[name] for notes in of_ranks) for name in RANK_NOTES if name in of_ranks[0]}
        return {**super().notes(of_ranks), **each}


def first_processes(plan: RecheckPlan, *, streams: bool) -> int:
    return _LONG_PROCESSES if streams or plan.device == "cuda" else _PROCESSES


def _sample_size(session: Session, costs: TransferCosts, plan: RecheckPlan) -> SampleSize:
    """The reference's, unless the drive has a limit that the reference did not know of."""
    reference, setting = plan.reference, Setting.from_key(plan.baseline)
    size = SampleSize(reference.size_bytes, reference.repeats, reference.stream, reference.on_huge_pages)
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
    return replace(stream_size(_NEW_STREAM, size.size_bytes, costs, limit, speeds), huge_pages=size.huge_pages)


def take_processes(session: Session, costs: TransferCosts, plan: RecheckPlan, is_open: Callable[[], bool]) -> None:
    """If the verdict `is_open` after the first processes, up to as many again follow."""
    size, ops = _sample_size(session, costs, plan), list(session.weights)
    first = first_processes(plan, streams=bool(size.stream))
    trial_bytes, setup_bytes = session.costs.of_trial(size).written_bytes, costs.setup_bytes(size.size_bytes)
    # After a failure, the files are made again.
    least = session.spent.written_bytes + (1 + _FORGIVEN_FAILURES) * setup_bytes + first * trial_bytes
    session.budget = Budget(session.budget.seconds, max(session.budget.written_bytes, least))
    fitting = (session.left.written_bytes - setup_bytes) // (first * trial_bytes) if trial_bytes else _MAX_TRIALS_EACH
    trials = 1 if size.stream else int(max(1, min(_MAX_TRIALS_EACH, fitting)))
    for number in range(2 * first):
        requests = [replace(size.request(STAGE, plan.baseline, op, number), process=f"recheck-{number}") for op in ops]
        if (number == first and not is_open()) or not session.affords(requests * trials):
            break
        if number % first == 0:
            session.begin("Measuring again" if number else "Measuring", first * trials * len(ops))
        last = session.take_all(requests * trials)[-1]
        failures = sum(bool(sample.error) for sample in session.taken(STAGE))
        if last.wrong_data or failures > _FORGIVEN_FAILURES:
            raise NvmebenchError(f"{plan.baseline} no longer works here: {last.error} Run `nvmebench doctor`.")
    session.end()
