"""A child that runs one command, and takes that command's whole process group down with it when it is stopped."""

import os
import signal
import subprocess

from nvmebench.measure.channel import compiling, connect_to_parent


def main() -> None:
    parent = connect_to_parent()
    command = parent.receive()["command"]
    try:
        with compiling():
            status = subprocess.run(command, check=False).returncode
        parent.send({"status": status})
    finally:
        os.killpg(0, signal.SIGKILL)  # A process that hangs may ignore anything gentler.


if __name__ == "__main__":
    main()
