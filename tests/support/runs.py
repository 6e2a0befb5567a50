"""Run folders made from synthetic drives."""

from dataclasses import replace

from nvmebench.host.drives import Disk, Drive
from nvmebench.host.place import Place
from nvmebench.runs.conclusion import conclude
from nvmebench.runs.folder import add_samples, create_run, open_run
from nvmebench.runs.plan import Machine, Plan
from nvmebench.runs.stored import save
from nvmebench.search.sizing import Limits
from nvmebench.settings import DEFAULTS
from nvmebench.units import GIB
from tests.support.drives import GRID


def place(rank=0, host="node", path="/mnt/nvme", **changes):
    drive = Drive(path, "/dev/nvme0n1", "ext4", "1f", 900 * GIB, "nvme0n1", (), (Disk("nvme0n1"),))
    return replace(Place(rank, host, path, drive, 64 * GIB, None, 65536, None, 16), **changes)


def store_run(folder, outcome, grid=GRID, places=None, samples=None, **changes):
    session = outcome.session
    places = places or [place(rank) for rank in range(session.ranks)]
    keys = tuple(setting.key for setting in grid)
    where = (places[0].path,)
    plan = Plan(
        "sweep", "2026-01-01", ("sweep", *where), where, len(places), session.workload, DEFAULTS.key, keys, Limits(GIB)
    )
    run = create_run(folder, replace(plan, **changes), Machine(tuple(places)))
    add_samples(run, session.samples if samples is None else samples)
    save(conclude(open_run(folder)).best, folder / "best.json")
    return folder
