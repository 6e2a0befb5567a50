"""The checks that decide whether a speed counts, on real files and DeepSpeed's real handle."""

import os
import zlib
from pathlib import Path

import pytest

from nvmebench.aio_setting import DEFAULTS
from nvmebench.host.toolchain import child_environment
from nvmebench.units import MIB
from nvmebench.workload import generic_workload

pytestmark = pytest.mark.any_deepspeed
FILE = Path("tensor-0-0.swp")


@pytest.fixture
def engine(drive, monkeypatch):
    for name, value in child_environment().items():
        monkeypatch.setenv(name, value)
    from nvmebench.drive.child.backends import AioBackend
    from nvmebench.drive.child.engine import Engine

    engine = Engine(AioBackend(pool_slots=1000), generic_workload("stream"))
    engine.create_files(2 * MIB, 1, DEFAULTS)
    return engine


def patch(offset, data):
    with FILE.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def test_files_are_fully_written_and_incompressible(engine):
    assert FILE.stat().st_blocks * 512 >= 2 * MIB
    assert len(zlib.compress(FILE.read_bytes())) > 0.99 * 2 * MIB


def test_no_io_thread_is_left_with_the_last_reference_to_a_freed_buffers_tensor(engine):
    """It would need the GIL to drop that, which old releases hold while they wait for the thread."""
    from nvmebench.drive.child.backends import AioBackend

    backend = AioBackend(pool_slots=1000)
    tensor = backend.pin(backend.handle(DEFAULTS), backend.allocate(MIB))
    backend.unpin()
    backend.free()
    # One reference is Python's.
    assert (tensor._use_count(), tensor.untyped_storage().nbytes()) == (2, 0)


def test_an_overwrite_that_did_nothing_is_caught(engine):
    old = FILE.read_bytes()
    engine.arm(DEFAULTS, "write")
    engine.run()
    patch(0, old)
    with pytest.raises(Exception, match="512 of 512 pages"):
        engine.verify()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda: patch(8192, FILE.read_bytes()[:4096]), "1 of 512 pages"),
        (lambda: patch(100, b"rot"), "contents differ"),
        (lambda: os.truncate(FILE, MIB), "left a file of 1048576"),
    ],
)
def test_a_misplaced_corrupt_or_short_write_is_caught(engine, damage, cause):
    engine.arm(DEFAULTS, "write")
    engine.run()
    damage()
    with pytest.raises(Exception, match=cause):
        engine.verify()


def test_a_timed_read_that_follows_a_write_checks_its_whole_contents(engine):
    engine.arm(DEFAULTS, "write")
    engine.run()
    engine.verify(read_follows=True)
    patch(100, b"rot")
    engine.arm(DEFAULTS, "read")
    engine.run()
    with pytest.raises(Exception, match="contents differ"):
        engine.verify()


def test_a_read_that_did_nothing_is_caught(engine):
    engine.arm(DEFAULTS, "read")
    with pytest.raises(Exception, match="512 of 512 pages"):
        engine.verify()


def test_a_return_value_of_failure_is_caught(engine):
    engine.arm(DEFAULTS, "read")
    FILE.unlink()
    with pytest.raises(Exception, match="returned -1"):
        engine.run()


def test_passes_take_turns_on_the_sets_and_a_later_read_checks_a_writes_whole_contents(engine):
    engine.create_files(2 * MIB, 4, DEFAULTS)
    files = sorted(Path().glob("*.swp"))
    before = [file.read_bytes() for file in files]
    assert len(set(before)) == 4
    engine.arm(DEFAULTS, "write")
    engine.run()
    engine.verify(read_follows=True)
    assert [file for file, old in zip(files, before, strict=True) if file.read_bytes() != old] == [FILE]
    patch(100, b"rot")
    for _ in range(3):
        engine.arm(DEFAULTS, "read")
        engine.run()
        engine.verify()
    engine.arm(DEFAULTS, "read")
    engine.run()
    with pytest.raises(Exception, match="contents differ"):
        engine.verify()
