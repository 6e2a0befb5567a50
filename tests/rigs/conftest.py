"""The rigs as fixtures. Each skips its tests, with the reason, where it cannot be set up."""

from contextlib import ExitStack

import pytest

from tests.support.guest import nvme_guest
from tests.support.rig import or_skip
from tests.support.slurm import slurm_cluster
from tests.support.throttled import throttled_drive


@pytest.fixture
def throttled(tmp_path):
    """Makes throttled drives: `throttled(size="4G", iops=3000, bytes_per_second=125 * MIB)`."""
    with ExitStack() as undo:
        yield lambda **options: or_skip(undo.enter_context, throttled_drive(tmp_path, **options))


@pytest.fixture
def slurm(tmp_path):
    with ExitStack() as undo:
        yield or_skip(undo.enter_context, slurm_cluster(tmp_path))


@pytest.fixture(scope="session")
def guest_with(tmp_path_factory):
    """The QEMU guest with a given kernel, such as "6.1". Each boots once, because that takes seconds of CPU."""
    guests = {}

    def boot(kernel):
        if kernel not in guests:
            guests[kernel] = or_skip(undo.enter_context, nvme_guest(tmp_path_factory.getbasetemp(), kernel))
        return guests[kernel]

    with ExitStack() as undo:
        yield boot


@pytest.fixture(scope="session")
def guest(guest_with):
    """The guest with Linux 6.1, ready to run any nvmebench command."""
    guest = guest_with("6.1")
    or_skip(guest.install_operators)
    return guest
