"""A stand-in for three workers. Rank 1 hangs, and rank 2 has reported losing rank 0 before rank 0 names rank 1."""

import os
import signal
import time
from pathlib import Path

from nvmebench.drive.workers.child.startup import connect_to_parent
from nvmebench.drive.workers.messages import LostRank

if __name__ == "__main__":
    parent, reported = connect_to_parent(), Path("rank 2 has reported")
    rank = parent.receive().rank
    if rank == 0:
        parent.receive()
        while not reported.exists():
            time.sleep(0.01)
        time.sleep(0.1)
        parent.send(LostRank(rank=1))
    elif rank == 1:
        signal.pause()
    else:
        parent.send(LostRank(rank=0))
        reported.touch()
    os._exit(0)
