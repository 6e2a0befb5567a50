"""What runs inside users' jobs: the import hook, the repairs of `nvmebench run`, and the watcher of trial launches.

The job's own interpreter loads this package under the name below, and may have no nvmebench or another release of it.
So use only relative imports, the standard library of Python 3.8, and the packages that the job itself has imported.
"""

NAME_IN_JOBS = "_nvmebench_runtime"


class Refusal(Exception):
    """Going on would give a wrong result. The message names the cause and the fix."""
