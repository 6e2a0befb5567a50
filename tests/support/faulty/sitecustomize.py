"""On PYTHONPATH, this gives workers a fault of older DeepSpeed releases.

With LOSE_WRITE_AFTER=JOURNAL, the last rank's first write with two threads after the confirmation has begun reports
success and writes nothing.
"""

import os
import sys
from pathlib import Path


class _Handle:
    def __init__(self, real, journal):
        self._real, self._journal = real, journal

    def __getattr__(self, name):
        return getattr(self._real, name)

    def sync_pwrite(self, *arguments):
        import torch.distributed as dist

        done = self._journal.with_name("lost")
        is_last = not dist.is_initialized() or dist.get_rank() == dist.get_world_size() - 1
        if is_last and not done.exists() and '"confirm"' in self._journal.read_text():
            done.touch()
            return 1
        return self._real.sync_pwrite(*arguments)


def _lose_a_write(journal):
    from nvmebench.drive.child.backends import AioBackend

    real = AioBackend.handle

    def handle(self, setting, second=False):
        made = real(self, setting, second)
        return _Handle(made, journal) if setting.intra_op_parallelism == 2 else made

    AioBackend.handle = handle


if "nvmebench.drive.workers.child.main" in sys.orig_argv:
    _lose_a_write(Path(os.environ["LOSE_WRITE_AFTER"]))
