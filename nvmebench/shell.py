"""Commands for users to copy, and the variables that go with them."""

import os
import shlex
from collections.abc import Mapping

# Any other variable is a list with colons, to which a value is added.
_SINGLE_VALUED = ("OMP_NUM_THREADS",)


def command_line(*words: object) -> str:
    """Quoted for a POSIX shell. A path that starts with a dash gets `./`, so that it is not read as a flag."""
    texts = (f"./{w}" if isinstance(w, os.PathLike) and str(w).startswith("-") else str(w) for w in words)
    return shlex.join(texts)


def flags_given(values: Mapping[str, object]) -> list[str]:
    """Each flag that has a value, and that value."""
    return [word for flag, value in values.items() if value for word in (flag, str(value))]


def added_to(name: str, value: str) -> str:
    """What `export_line` would make of this process's own variable."""
    return value if name in _SINGLE_VALUED else ":".join(filter(None, [os.environ.get(name), value]))


def export_line(name: str, value: str) -> str:
    """A colon-separated variable keeps what it already holds."""
    if name in _SINGLE_VALUED:
        return f"export {name}={shlex.quote(value)}"
    return f'export {name}="${{{name}:+${name}:}}"{shlex.quote(value)}'


def launch_lines(env: Mapping[str, str], cpus: str | None) -> list[str]:
    """To run in the shell that then launches the job."""
    binding = [f"{command_line('taskset', '--cpu-list', '--pid', cpus)} $$"] if cpus else []
    return [*(export_line(name, value) for name, value in env.items()), *binding]
