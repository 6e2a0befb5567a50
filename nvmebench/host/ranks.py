"""Where one rank runs: its host, its drive, and the room that it has there."""

import os
import platform
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nvmebench import __version__
from nvmebench.findings import Finding
from nvmebench.host import limits
from nvmebench.host.drives import Drive
from nvmebench.host.health import Health
from nvmebench.host.toolchain import installed_version
from nvmebench.runtime.node_ram import spare_ram_bytes

MAX_RANKS = 256


@dataclass(frozen=True)
class RankInfo:
    rank: int
    host: str
    path: str
    drive: Drive
    available_ram_bytes: int
    memlock_bytes: int | None
    free_aio_slots: int
    huge_pages_obstacle: str | None
    cpus: int
    versions: dict[str, str] = field(default_factory=dict)
    findings: tuple[Finding, ...] = ()
    gpu: str | None = None
    # The node of the CPU that the rank was running on once it had started.
    numa_node: int | None = None
    # When the run began. Empty if the log could not be read.
    health: tuple[Health, ...] = ()

    @property
    def warnings_about_speeds(self) -> list[Finding]:
        """Those of its findings that bear on how far a run's figures can be trusted."""
        keys = ("drive", "busy", "DeepSpeed", "GDS driver", "health")
        return [finding for finding in self.findings if finding.severity == "warning" and finding.key in keys]

    @property
    def drive_id(self) -> tuple[str, tuple[str, ...]]:
        return self.host, self.drive.hardware


def describe_rank(rank: int, directory: Path, drive: Drive, findings: Sequence[Finding], gpu: str | None) -> RankInfo:
    versions = {"nvmebench": __version__, "python": platform.python_version(), "kernel": platform.release()}
    versions |= {name: str(installed_version(name)) for name in ("deepspeed", "torch")}
    return RankInfo(
        rank,
        socket.gethostname(),
        os.path.abspath(directory),
        drive,
        spare_ram_bytes(),
        limits.memlock_bytes(hard=True),
        limits.free_aio_slots(),
        limits.huge_pages_obstacle(),
        limits.usable_cpus(),
        versions,
        tuple(findings),
        gpu,
    )


def ranks_on_host(places: Sequence[RankInfo], place: RankInfo) -> int:
    return sum(other.host == place.host for other in places)


def ranks_on_drive(places: Sequence[RankInfo], place: RankInfo) -> int:
    return sum(other.drive_id == place.drive_id for other in places)
