"""A rank's process: takes commands from the parent on rank 0, and from rank 0 elsewhere, and runs a service."""

import os
import time
import traceback
from importlib import import_module
from pathlib import Path
from typing import Protocol

import psutil

from nvmebench.measure.channel import Channel, Closed, Message, compiling, connect_to_parent
from nvmebench.measure.group import Group, RankLost
from nvmebench.measure.team import GRACE_SECONDS

# Loading a cached operator also runs a few helper programs, but only briefly.
_COMPILER_CPU_SECONDS = 8


class Service(Protocol):
    """Built from `(options, group)`."""

    def load(self) -> None:
        """Whatever may have to compile."""

    def handle(self, command: Message) -> Message: ...


def _numa_node() -> int | None:
    nodes = Path(f"/sys/devices/system/cpu/cpu{psutil.Process().cpu_num()}").glob("node[0-9]*")
    return next((int(node.name[4:]) for node in nodes), None)


def _serve(parent: Channel) -> None:
    start = parent.receive()
    group = Group(start["rank"], start["size"], start["rendezvous"])
    service: Service
    while True:
        group.timeout_seconds += GRACE_SECONDS * bool(group.rank)
        command = group.broadcast(None if group.rank else parent.receive())
        # Rank 0 gives up first, so that it is the one to name a rank that hangs.
        group.timeout_seconds = command["timeout"] + 2 * bool(group.rank)
        if group.rank:
            parent.send({"busy": command["timeout"]})
        if command["do"] == "finish":
            group.barrier()
            parent.send({"finished": command["error"]})
            return
        if command["do"] == "greet":
            reply = start["greeting"]
        elif command["do"] == "load":
            module, _, name = command["service"].partition(":")
            service = getattr(import_module(module), name)({**command["options"], **start["options"]}, group)
            began, helpers = time.monotonic(), os.times().children_user
            with compiling():
                service.load()
            compiled = os.times().children_user - helpers > _COMPILER_CPU_SECONDS
            reply = {"compile_seconds": (time.monotonic() - began) * compiled, "numa_node": _numa_node()}
        else:
            reply = service.handle(command)
        replies = group.gather(reply)
        if not group.rank:
            parent.send({"replies": replies})


def main() -> None:
    parent = connect_to_parent()
    try:
        _serve(parent)
    except RankLost as error:
        parent.send({"lost": error.rank})
    except Closed:
        pass
    except Exception as error:
        traceback.print_exc()
        parent.send({"error": f"{type(error).__name__}: {error}", "trace": traceback.format_exc()})
    # Destroying a handle takes 34 ms for each of its threads; the kernel frees them all at once.
    os._exit(0)


if __name__ == "__main__":
    main()
