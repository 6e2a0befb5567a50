"""Reading a job from its config's file."""

from pathlib import Path

from nvmebench.config.document import dotted
from nvmebench.config.launchers.locate import open_config
from nvmebench.errors import InputError
from nvmebench.zero.aio import target_version
from nvmebench.zero.job import ZERO, Job


def read_known_job(path: Path, *, uses_paths: bool = True) -> Job:
    """For measuring, which cannot do with a placeholder in the values that shape the I/O."""
    job = read_job(path)
    unknown = [
        key for block in ("aio", ZERO) for key in job.placeholders(block) if uses_paths or key[-1] != "nvme_path"
    ]
    if unknown:
        raise InputError(
            f"{path}: {dotted(unknown[0])} is a placeholder, so its value is unknown here. "
            "Give a copy of the config in which it is filled in."
        )
    return job


def read_job(path: Path) -> Job:
    opened = open_config(path)
    return Job(opened.data, target_version(), opened.launch.element_bytes, opened.launch.accumulation)
