"""Run folders made from synthetic drives."""

import random
from dataclasses import replace

from nvmebench.aio_setting import DEFAULTS
from nvmebench.commands.kinds import KINDS
from nvmebench.commands.options import RecheckOptions, SweepOptions
from nvmebench.commands.recheck.command import read_reference
from nvmebench.commands.recheck.plan import RecheckPlan
from nvmebench.commands.sweep.command import SweepPlan
from nvmebench.host.drives import Disk, Drive
from nvmebench.host.health import Health
from nvmebench.host.ranks import RankInfo
from nvmebench.measurements import RankSample
from nvmebench.runs.folder import SAMPLES, create_run
from nvmebench.runs.journal import Journal
from nvmebench.search.samples import Request, Sample
from nvmebench.stored import save
from nvmebench.units import GIB
from tests.support.drives import GRID
from tests.support.released import conclude_stored

HEALTH = Health(
    disk="nvme0n1", serial="S0", percent_used=10, written_bytes=102_400_000_000_000, temperature_celsius=41,
    throttle_count=6, hot_minutes=4, media_errors=0, critical_warning=0,
)  # fmt: skip


def place(rank=0, host="node", path="/mnt/nvme", **changes):
    drive = Drive(path, "/dev/nvme0n1", "ext4", "1f", 900 * GIB, "nvme0n1", (), (Disk("nvme0n1"),))
    return replace(RankInfo(rank, host, path, drive, 64 * GIB, None, 65536, None, 16), **changes)


def cloud_place():
    return place(drive=replace(place().drive, disks=(Disk("nvme1n1", "Amazon Elastic Block Store"),)))


def store_run(folder, outcome, grid=GRID, places=None, samples=None, **changes):
    session = outcome.session
    places = places or [place(rank) for rank in range(session.model.ranks)]
    plan = SweepPlan(
        kind="sweep",
        created="2026-01-01T00:00:00+00:00",
        options=SweepOptions(directories=places[0].path),
        command=("sweep", places[0].path),
        directories=(places[0].path,),
        ranks=len(places),
        workload=session.model.workload,
        baseline=DEFAULTS.key,
        settings=tuple(setting.key for setting in grid),
        limits=outcome.limits,
    )
    return _store(folder, replace(plan, **changes), places, outcome.journal if samples is None else samples)


def store_recheck(folder, run, shares, *, places=None, spread=0.02, seed=0, processes=12, seen=None, **changes):
    """Each host runs at its share of the reference's speed: one number, or one for each op.

    `seen` has further fields of each rank's sample, with a value for each rank.
    """
    reference, before, key = read_reference(run)
    places = places or [place(rank, f"node{rank or ''}") for rank in range(len(shares))]
    luck, samples, size = random.Random(seed), [], reference.size_bytes
    for number in range(processes):
        factors = [luck.lognormvariate(0, spread) for _ in places]
        for op, speeds in reference.drives[0].speeds.items():
            own = (share[op] if isinstance(share, dict) else share for share in shares)
            times = [size / (sum(speeds) / len(speeds) * share * f) for share, f in zip(own, factors, strict=True)]
            request = Request("recheck", key, op, size, round=number, process=f"recheck-{number}")
            ranks = tuple(
                RankSample(seconds, 0, **{name: values[rank] for name, values in (seen or {}).items()})
                for rank, seconds in enumerate(times)
            )
            samples.append(Sample(request, max(times), 0, size * len(places), max(times), ranks=ranks))
    fields = {name: getattr(before, name) for name in ("directories", "workload", "limits")}
    plan = RecheckPlan(
        **fields,
        kind="recheck",
        created="2026-02-01T00:00:00+00:00",
        options=RecheckOptions(run=run),
        command=("recheck", str(run)),
        ranks=len(places),
        baseline=key,
        settings=(key,),
        reference=reference,
        tolerance_percent=15,
    )
    return _store(folder, replace(plan, **changes), places, samples)


def _store(folder, plan, places, samples):
    create_run(KINDS[plan.kind], folder, plan, places)
    journal = Journal(folder / SAMPLES)
    for sample in samples:
        journal.append(sample)
    save(conclude_stored(folder).best, folder / "best.json")
    return folder
