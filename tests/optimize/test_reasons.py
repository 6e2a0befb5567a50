"""The reason that `optimize` gives for a change is the one that holds for this job."""

import pytest

from nvmebench.change import Change
from nvmebench.commands.reasons import reasons_for_change
from nvmebench.units import GIB, MIB
from nvmebench.zero.estimate import Estimate, Machine
from nvmebench.zero.job import Job
from nvmebench.zero.keys import BLOCK_SIZE
from nvmebench.zero.models.model import Model
from tests.support.jobs import zero3


@pytest.mark.parametrize(
    ("block_size", "reason"),
    [(2 * MIB, "A sweep measured this as faster"), (16 * MIB, "not swapped, which keeps 32 MiB in RAM")],
)
def test_a_block_size_is_explained_by_what_it_keeps_in_ram_only_if_it_changes_that(block_size, reason):
    """The model has four tensors of 8 MiB."""
    model = Model("four layers", {f"layers.{number}.weight": (2048, 2048) for number in range(4)})
    before = Job(zero3("/mnt/nvme", optimizer={"device": "cpu"}, aio={"block_size": MIB}), None, model=model)
    change = Change({BLOCK_SIZE: block_size})
    after = Estimate(before.changed(change.changes), Machine(ram_bytes=64 * GIB))
    assert reason in reasons_for_change(change, before, after, repairs={}, threads=1)[BLOCK_SIZE]
