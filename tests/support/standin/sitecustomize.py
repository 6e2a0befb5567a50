"""On PYTHONPATH, this puts cuda_standin.py in the place of nvmebench.drive.workers.child.cuda in every process.

With LEAKED_DESCRIPTORS=N, a worker holds that many before it opens any of its own, as DeepSpeed 0.17.1 to 0.19.2 cause.
"""

import os
import resource
import sys
from importlib.util import spec_from_file_location
from pathlib import Path


class _Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "nvmebench.drive.workers.child.cuda":
            return spec_from_file_location(name, Path(__file__).with_name("cuda_standin.py"))
        return None


sys.meta_path.insert(0, _Finder)
if "nvmebench.drive.workers.child.main" in sys.orig_argv:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    for _ in range(int(os.environ.get("LEAKED_DESCRIPTORS", "0"))):
        os.open(os.devnull, os.O_RDONLY)
