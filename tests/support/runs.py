"""Run folders made from synthetic drives."""

import random
from dataclasses import replace

from nvmebench.commands.kinds import conclude_stored
from nvmebench.commands.recheck.plan import RecheckPlan
from nvmebench.commands.recheck.reference import read_reference
from nvmebench.drive.plan import AioPlan
from nvmebench.drive.transfers.plan import Limits
from nvmebench.host.drives import Disk, Drive
from nvmebench.host.health import Health
from nvmebench.host.ranks import RankInfo
from nvmebench.runs.folder import SAMPLES, create_run
from nvmebench.runs.journal import Journal
from nvmebench.runs.plan import Machine
from nvmebench.search.samples import RankSample, Request, Sample
from nvmebench.settings import DEFAULTS
from nvmebench.stored import save
from nvmebench.units import GIB
from tests.support.drives import GRID

HEALTH = Health(
    disk="nvme0n1", serial="S0", percent_used=10, written_bytes=102_400_000_000_000, temperature_celsius=41,
    throttle_count=6, hot_minutes=4, media_errors=0, critical_warning=0,
)  # fmt: skip


def place(rank=0, host="node", path="/mnt/nvme", **changes):
    drive = Drive(path, "/dev/nvme0n1", "ext4", "1f", 900 * GIB, "nvme0n1", (), (Disk("nvme0n1"),))
    return replace(RankInfo(rank, host, path, drive, 64 * GIB, None, 65536, None, 16), **changes)


def store_run(folder, outcome, grid=GRID, places=None, samples=None, **changes):
    session = outcome.session
    places = places or [place(rank) for rank in range(session.model.ranks)]
    plan = AioPlan(
        kind="sweep",
        created="2026-01-01T00:00:00+00:00",
        command=("sweep", places[0].path),
        directories=(places[0].path,),
        ranks=len(places),
        workload=session.model.workload,
        baseline=DEFAULTS.key,
        settings=tuple(setting.key for setting in grid),
        limits=Limits(GIB),
    )
    return _store(folder, replace(plan, **changes), places, session.samples if samples is None else samples)


def store_recheck(folder, run, shares, *, places=None, spread=0.02, seed=0, processes=12, notes=None, **changes):
    """Each host runs at its share of the reference's speed: one number, or one for each op."""
    reference, before, key = read_reference(run)
    places = places or [place(rank, f"node{rank or ''}") for rank in range(len(shares))]
    luck, samples, size = random.Random(seed), [], reference.size_bytes
    for number in range(processes):
        factors = [luck.lognormvariate(0, spread) for _ in places]
        for op, speeds in reference.drives[0].speeds.items():
            own = (share[op] if isinstance(share, dict) else share for share in shares)
            times = [size / (sum(speeds) / len(speeds) * share * f) for share, f in zip(own, factors, strict=True)]
            request = Request("recheck", key, op, size, round=number, process=f"recheck-{number}")
            ranks = tuple(RankSample(seconds, 0) for seconds in times)
            samples.append(
                Sample(request, max(times), 0, size * len(places), max(times), ranks=ranks, notes=notes or {})
            )
    fields = {name: getattr(before, name) for name in ("directories", "workload", "limits")}
    plan = RecheckPlan(
        **fields,
        kind="recheck",
        created="2026-02-01T00:00:00+00:00",
        command=("recheck", str(run)),
        ranks=len(places),
        baseline=key,
        settings=(key,),
        reference=reference,
        tolerance_percent=15,
    )
    return _store(folder, replace(plan, **changes), places, samples)


def _store(folder, plan, places, samples):
    create_run(folder, plan, Machine(tuple(places)))
    journal = Journal(folder / SAMPLES)
    for sample in samples:
        journal.append(sample)
    save(conclude_stored(folder).best, folder / "best.json")
    return folder
