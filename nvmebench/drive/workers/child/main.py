"""A worker's main program: takes commands from the parent on rank 0, and from rank 0 elsewhere, and runs a service."""

import os
import time
import traceback
from importlib import import_module
from pathlib import Path
from typing import Any

import psutil

from nvmebench.drive.workers.child.group import Group, RankLost
from nvmebench.drive.workers.child.service import Service
from nvmebench.drive.workers.child.startup import compiling, connect_to_parent
from nvmebench.drive.workers.messages import (
    Busy,
    Call,
    Channel,
    ChannelClosed,
    Crashed,
    Finish,
    Greet,
    Load,
    Loaded,
    LostRank,
    Message,
    Nothing,
    Replies,
    Start,
    expect,
)
from nvmebench.drive.workers.pool import GRACE_SECONDS

# Loading a cached operator also runs a few helper programs, but only briefly.
_COMPILER_CPU_SECONDS = 8
# Rank 0 gives up this much sooner than the others, so that it is the one to name a rank that hangs.
_RANK_0_LEAD_SECONDS = 2


def _numa_node() -> int | None:
    nodes = Path(f"/sys/devices/system/cpu/cpu{psutil.Process().cpu_num()}").glob("node[0-9]*")
    return next((int(node.name[4:]) for node in nodes), None)


def _load(command: Load, start: Start, group: Group) -> tuple[Service[Any], Loaded]:
    module, _, name = command.service.partition(":")
    service: Service[Any] = getattr(import_module(module), name)(command.options, start.assignment, group)
    service.prepare()
    began, helpers = time.monotonic(), os.times().children_user
    with compiling():
        service.load()
    compiled = os.times().children_user - helpers > _COMPILER_CPU_SECONDS
    return service, Loaded(compile_seconds=time.monotonic() - began if compiled else 0, numa_node=_numa_node())


def _next_command(parent: Channel, group: Group) -> Message:
    if not group.rank:
        call = expect(Call, group.broadcast(parent.receive()))
        group.timeout_seconds = call.timeout_seconds
        return call.command
    group.timeout_seconds += GRACE_SECONDS
    call = expect(Call, group.broadcast(Nothing()))
    group.timeout_seconds = call.timeout_seconds + _RANK_0_LEAD_SECONDS
    parent.send(Busy(timeout_seconds=call.timeout_seconds))
    return call.command


def _serve(parent: Channel) -> None:
    start = expect(Start, parent.receive())
    group = Group(start.rank, start.size, start.rendezvous_file)
    reply: Message
    while not isinstance(command := _next_command(parent, group), Finish):
        if isinstance(command, Greet):
            reply = start.greeting
        elif isinstance(command, Load):
            service, reply = _load(command, start, group)
        else:
            reply = service.handle(command)
        replies = group.gather(reply)
        if not group.rank:
            parent.send(Replies(replies=tuple(replies)))
    # No rank may leave before all have the command.
    group.gather(Nothing())
    group.broadcast(Nothing())
    parent.send(command)


def main() -> None:
    parent = connect_to_parent()
    try:
        _serve(parent)
    except RankLost as error:
        parent.send(LostRank(rank=error.rank))
    except ChannelClosed:
        pass
    except Exception as error:
        traceback.print_exc()
        parent.send(Crashed(error=f"{type(error).__name__}: {error}", trace=traceback.format_exc()))
    # Destroying a handle takes 34 ms for each of its threads; the kernel frees them all at once.
    os._exit(0)


if __name__ == "__main__":
    main()
