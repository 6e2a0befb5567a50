"""Commands for users to copy, and the variables that go with them."""

import os
import shlex
from collections.abc import Mapping, Sequence

from nvmebench.errors import InputError
from nvmebench.units import size_word

# Any other variable is a list with colons, to which a value is added.
_SINGLE_VALUED = ("OMP_NUM_THREADS", "NVMEBENCH_RAM")


def command_line(*words: object) -> str:
    """Quoted for a POSIX shell. A path that starts with a dash gets `./`, so that it is not read as a flag."""
    texts = (f"./{w}" if isinstance(w, os.PathLike) and str(w).startswith("-") else str(w) for w in words)
    return shlex.join(texts)


def run_line(best: os.PathLike[str] | None = None, command: str = "COMMAND", ram_bytes: int | None = None) -> str:
    """The line that launches a job with the swapper and the repairs, and with the environment of `best`."""
    flags = (*(("--best", best) if best else ()), *(("--ram", size_word(ram_bytes)) if ram_bytes else ()))
    return f"{command_line('nvmebench', 'run', *flags)} -- {command}"


def cannot_start(command: Sequence[str], error: OSError, name: str) -> InputError:
    """For a launch line that was given to `nvmebench NAME`."""
    fix = f"Give the words of your launch line after `--`, as in `nvmebench {name} -- deepspeed train.py`."
    if "=" in command[0]:
        fix = "Put variables before `nvmebench`, and the launch line after `--` without quotes around it."
    return InputError(f"Cannot start {command[0].partition('=')[0]}: {error.strerror}. {fix}")


def added_to(name: str, value: str, env: Mapping[str, str] = os.environ) -> str:
    """What `launch_lines` would make of this variable."""
    return value if name in _SINGLE_VALUED else ":".join(filter(None, [env.get(name), value]))


def without_advised(advised: Mapping[str, str]) -> dict[str, str | None]:
    """What these variables were before the user followed the advice in this shell. None means that it was not set."""
    parts = {name: os.environ[name].split(":") for name in advised if name in os.environ}
    return {name: ":".join(p for p in own if p not in advised[name].split(":")) or None for name, own in parts.items()}


def with_variables(env: Mapping[str, str], changes: Mapping[str, str | None]) -> dict[str, str]:
    return {name: value for name, value in {**env, **changes}.items() if value is not None}


def _export_line(name: str, value: str) -> str:
    """A colon-separated variable keeps what it already holds."""
    if name in _SINGLE_VALUED:
        return f"export {name}={shlex.quote(value)}"
    return f'export {name}="${{{name}:+${name}:}}"{shlex.quote(value)}'


def launch_lines(env: Mapping[str, str], cpus: str | None) -> list[str]:
    """To run in the shell that then launches the job."""
    binding = [f"{command_line('taskset', '--cpu-list', '--pid', cpus)} $$"] if cpus else []
    return [*(_export_line(name, value) for name, value in env.items()), *binding]
