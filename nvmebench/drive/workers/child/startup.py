"""A child's first steps: its channel, its limits, and ending when its parent does."""

import contextlib
import os
import resource
import signal
import sys
from collections.abc import Iterator
from multiprocessing.connection import Connection

from nvmebench.drive.workers.messages import Channel
from nvmebench.signals import die_with_parent


def connect_to_parent() -> Channel:
    """The first call in a child."""
    descriptor, parent = map(int, sys.argv[1:3])
    die_with_parent()
    if os.getppid() != parent:
        sys.exit(1)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Descriptors too: DeepSpeed 0.17.1 to 0.19.2 leak one with every transfer.
    for limit in (resource.RLIMIT_MEMLOCK, resource.RLIMIT_NOFILE):
        with contextlib.suppress(ValueError):
            resource.setrlimit(limit, (resource.getrlimit(limit)[1],) * 2)
    os.set_inheritable(descriptor, False)
    return Channel(Connection(descriptor))


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """While an operator may be compiling, end by unwinding: a killed build leaves a lock that blocks all later ones."""

    def unwind(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.killpg(0, signal.SIGTERM)
        with contextlib.suppress(ChildProcessError):
            os.wait()  # ninja stops its compilers before it exits.
        sys.exit(1)

    signal.signal(signal.SIGTERM, unwind)
    die_with_parent(signal.SIGTERM)
    yield
    die_with_parent()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
