"""On PYTHONPATH, this spares Python from searching torch's modules for garbage, which is a quarter of a short run.

Young objects are collected as usual, so a job's memory stays the same. The next `sitecustomize` on the path still runs.
"""

import atexit
import gc
import os
import sys
import time
from importlib.machinery import PathFinder
from importlib.util import module_from_spec

# Full collections come often only while the heap grows fast, which is during the imports, and once more at the exit.
gc.set_threshold(*gc.get_threshold()[:2], 1000)
atexit.register(gc.freeze)


@atexit.register
def _let_gloo_finish():
    """A thread of Gloo's that still needs the GIL to drop its last tensors aborts a Python that is shutting down."""
    if "torch.distributed" in sys.modules:
        time.sleep(0.1)


if _next := PathFinder.find_spec(__name__, sys.path[sys.path.index(os.path.dirname(__file__)) + 1 :]):
    sys.modules[__name__] = module_from_spec(_next)
    _next.loader.exec_module(sys.modules[__name__])
