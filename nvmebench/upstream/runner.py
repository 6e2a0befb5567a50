"""A child that runs one command, and takes that command's whole process group down with it when it is stopped."""

import subprocess

from nvmebench.measure.channel import compiling, connect_to_parent


def main() -> None:
    parent = connect_to_parent()
    command = parent.receive()["command"]
    with compiling():
        status = subprocess.run(command, check=False).returncode
    parent.send({"status": status})


if __name__ == "__main__":
    main()
