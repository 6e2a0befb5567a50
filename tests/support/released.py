"""Copies of the runs that the releases made."""

import json
import shutil
import socket
from dataclasses import asdict
from pathlib import Path

from nvmebench.commands.kinds import open_stored
from nvmebench.host.drives import describe_drive
from nvmebench.host.toolchain import installed_version
from tests.support.interface import RELEASED

# The runs of commit 18fe194 have plain names. Those of later commits are in a folder for each, as `6b7a4b0/sweep` is.
NAMES = sorted(str(path.parent.relative_to(RELEASED)) for path in RELEASED.rglob("plan.json"))
# The stored runs have these in place of the directories in which they were made.
_DRIVE, _WORKING_DIRECTORY = "/mnt/nvme", "/home/user/job"


def copy_run(name):
    return Path(shutil.copytree(RELEASED / name, name))


def read_json(path):
    return json.loads(path.read_text())


def edit_json(path, change):
    document = read_json(path)
    change(document)
    path.write_text(json.dumps(document))


def _move_paths(file, directory):
    file.write_text(file.read_text().replace(_DRIVE, str(directory)).replace(_WORKING_DIRECTORY, str(Path.cwd())))


def copy_job(directory):
    """Put the script and the configs of the stored runs' job into the working directory. It swaps to `directory`."""
    for file in (RELEASED / "6b7a4b0/job").glob("*.*"):
        _move_paths(Path(shutil.copyfile(file, file.name)), directory)


def move_to(run, directory):
    """Make the run one that was started here and measured on this machine's `directory`, as `--resume` insists."""

    def relocate(machine):
        for place in machine["places"]:
            drive = {key: value for key, value in asdict(describe_drive(directory)).items() if key in place["drive"]}
            place.update(host=socket.gethostname(), path=str(directory), drive=drive)
            place["versions"]["deepspeed"] = str(installed_version("deepspeed"))

    edit_json(run / "machine.json", relocate)
    _move_paths(run / "plan.json", directory)
    return run


def conclude_stored(run):
    return open_stored(Path(run)).conclude()
