"""Runs in the guest: what nvmebench sees behind directories, as JSON, without importing torch.

Arguments: `describe DIRECTORY...`, `health DIRECTORY` or `load DIRECTORY DEVICE`.
"""

import json
import mmap
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

from nvmebench.host.activity import read_counters, sustained_load
from nvmebench.host.checks import drive_findings
from nvmebench.host.drives import describe_drive
from nvmebench.host.health import read_health
from nvmebench.units import KIB, MIB

READ_BYTES, WRITTEN_BYTES = 8 * MIB, 16 * MIB
# On a busy host the guest stalls now and then, and one quiet moment is enough for a drive to count as idle.
_LOAD_SECONDS = 60
# The driver does not split this. With many requests in flight, QEMU 7.2's NVMe controller can stop answering.
_REQUEST_BYTES = 256 * KIB


def _counted_bytes(directory, device):
    """What the counters saw of READ_BYTES and WRITTEN_BYTES of direct I/O."""
    os.sync()
    before = read_counters(device)
    if before is None:
        return None
    path = directory / "probe"
    with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_DIRECT), "r+b", buffering=0) as file:
        buffer = mmap.mmap(-1, _REQUEST_BYTES)
        for _ in range(WRITTEN_BYTES // _REQUEST_BYTES):
            file.write(buffer)
        file.seek(0)
        for _ in range(READ_BYTES // _REQUEST_BYTES):
            file.readinto(buffer)
    after = read_counters(device)
    path.unlink()
    return {"read": after.read_bytes - before.read_bytes, "written": after.written_bytes - before.written_bytes}


def describe(directory):
    drive = describe_drive(directory)
    return {
        **asdict(drive),
        "text": str(drive),
        "findings": [finding.seen for finding in drive_findings(directory, drive)],
        "counted": _counted_bytes(directory, drive.counted_device),
    }


def _read_until(stop, device):
    buffer = mmap.mmap(-1, _REQUEST_BYTES)
    with open(os.open(device, os.O_RDONLY | os.O_DIRECT), "rb", buffering=0) as file:
        while not stop.is_set():
            os.preadv(file.fileno(), [buffer], 0)


def load(directory, device):
    """What the busy-drive check says before, and while, `device` is read without pause."""
    drive = describe_drive(directory)
    seen = {"idle": sustained_load(drive), "busy": None}
    stop = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(_read_until, stop, device)
        try:
            deadline = time.monotonic() + _LOAD_SECONDS
            while not seen["busy"] and time.monotonic() < deadline:
                seen["busy"] = sustained_load(drive)
        finally:
            stop.set()
        reader.result()
    return seen


if __name__ == "__main__":
    if sys.argv[1] == "load":
        json.dump(load(Path(sys.argv[2]), sys.argv[3]), sys.stdout)
    elif sys.argv[1] == "health":
        healths, findings = read_health(describe_drive(Path(sys.argv[2])))
        json.dump({"disks": list(map(asdict, healths)), "said": list(map(str, findings))}, sys.stdout)
    else:
        json.dump({Path(point).name: describe(Path(point)) for point in sys.argv[2:]}, sys.stdout)
