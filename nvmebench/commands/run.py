"""`run`: replace this process with the user's job, in an environment that brings it the repairs and the swapper."""

import os
import signal
from collections.abc import Sequence
from typing import NoReturn

from nvmebench.arguments import StrPath, optional, parse_path
from nvmebench.errors import NvmebenchError
from nvmebench.runtime import environment
from nvmebench.shell import added_to, cannot_start


def _variables_of(best: StrPath | None) -> dict[str, str]:
    path = optional("--best", best, parse_path)
    if path is None:
        return {}
    from nvmebench.commands.best import JobBest
    from nvmebench.commands.recommendation import read_recommendation

    result = read_recommendation(path).best
    variables = {name: added_to(name, value) for name, value in (result.env if result else {}).items()}
    cpus = {environment.CPUS: result.cpus.replace(",", ":")} if isinstance(result, JobBest) and result.cpus else {}
    return {**variables, **cpus, environment.FROM_BEST: ":".join(variables)}


def become_job(command: Sequence[str], best: StrPath | None, ram_bytes: int | None) -> NoReturn:
    if os.pathsep in environment.HOOK_FOLDER:
        raise NvmebenchError(
            f"PYTHONPATH cannot name {environment.HOOK_FOLDER}, because of its colon. Install nvmebench elsewhere."
        )
    limit = {environment.RAM: str(ram_bytes)} if ram_bytes else {}
    env = environment.with_repairs({**os.environ, **_variables_of(best), **limit})
    environment.bind_to_cpus(env)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the job would inherit that.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), env)
    except OSError as error:
        raise cannot_start(command, error, "run") from None
