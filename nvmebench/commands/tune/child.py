"""A child that runs one command, and takes that command's whole process group down with it when it is stopped."""

import os
import signal
import subprocess

from nvmebench.drive.messages import RunProgram
from nvmebench.drive.workers.child.startup import compiling, connect_to_parent
from nvmebench.drive.workers.messages import Nothing, expect


def main() -> None:
    parent = connect_to_parent()
    command = expect(RunProgram, parent.receive())
    try:
        with compiling():
            subprocess.run(command.arguments, check=False)
        parent.send(Nothing())
    finally:
        os.killpg(0, signal.SIGKILL)  # A process that hangs may ignore anything gentler.


if __name__ == "__main__":
    main()
