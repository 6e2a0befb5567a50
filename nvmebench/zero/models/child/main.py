"""Reads one request from each line of standard input, and writes the answers to 0.json, 1.json and so on."""

import json
import resource
import sys
from pathlib import Path

import psutil

from nvmebench.files import replace_file
from nvmebench.signals import die_with_parent
from nvmebench.units import GIB
from nvmebench.zero.models.building import ANSWER, Request

# The largest models take a twentieth of this. A config with a billion layers would take all that there is.
_MAX_GROWTH_BYTES = 4 * GIB


def _limit_memory() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if soft == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + _MAX_GROWTH_BYTES, hard))


def main() -> None:
    die_with_parent()
    requests = [Request(**json.loads(line)) for line in sys.stdin]
    from nvmebench.zero.models.child.describing import answer

    _limit_memory()
    for number, request in enumerate(requests):
        replace_file(Path(f"{number}.json"), ANSWER.dump_json(answer(request)))


if __name__ == "__main__":
    main()
