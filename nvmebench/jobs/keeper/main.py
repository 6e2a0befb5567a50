"""Waiting until nvmebench closes our standard input or dies, and then ending the job and removing what it left."""

import os
import re
import signal
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from nvmebench.files import remove_tree
from nvmebench.host.scratch import keep_while_alive
from nvmebench.jobs.keeper import starter
from nvmebench.signals import STOP_SIGNALS, adopt_orphans

# DeepSpeed's CPU backend never removes its own, and each holds 66 MiB of RAM.
_SEGMENT = re.compile(r"/dev/shm/deepspeed_allreduce_buffer_[\w.-]+")
_POLL_SECONDS = 0.02


def _real_segments(job: list[psutil.Process]) -> set[Path]:
    """Under the kernel guard, the job has a /dev/shm of its own."""
    found: set[Path] = set()
    for process in job:
        with suppress(OSError):
            if os.path.samefile(f"/proc/{process.pid}/root/dev/shm", "/dev/shm"):
                found.update(map(Path, _SEGMENT.findall(os.fsdecode(Path(f"/proc/{process.pid}/maps").read_bytes()))))
    return found


def _end_job() -> set[Path]:
    """No handler runs, so none can save on its way out. Returns the job's shared memory, once the job is gone."""
    segments: set[Path] = set()
    with suppress(ChildProcessError):
        while True:
            job = psutil.Process().children(recursive=True)
            segments |= _real_segments(job)
            # A launcher must not start a rank again. Nothing comes between the two signals, because the job would
            # stay frozen if this process were killed there.
            for number in (signal.SIGSTOP, signal.SIGKILL):
                for process in job:
                    with suppress(psutil.Error):
                        process.send_signal(number)
            time.sleep(_POLL_SECONDS)
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    return segments


def main() -> None:
    folder, descriptor = Path(sys.argv[1]), int(sys.argv[2])
    adopt_orphans()
    keep_while_alive(folder)  # It lists what has to be removed after the job.
    if not os.fork():
        starter.main(folder, Connection(descriptor))
    os.close(descriptor)
    for number in STOP_SIGNALS:  # A batch system sends these to every process. nvmebench then ends us in order.
        signal.signal(number, signal.SIG_IGN)
    sys.stdin.buffer.read()
    # The folder goes here too, since nvmebench may yet be killed while it waits for us.
    for path in (*_end_job(), *(note.readlink() for note in folder.glob("leftovers/*")), folder):
        remove_tree(path)
