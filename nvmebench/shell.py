"""Commands for users to copy, and the variables that go with them."""

import os
import shlex


def command_line(*words: object) -> str:
    """Quoted for a POSIX shell. A path that starts with a dash gets `./`, so that it is not read as a flag."""
    texts = (f"./{w}" if isinstance(w, os.PathLike) and str(w).startswith("-") else str(w) for w in words)
    return shlex.join(texts)


def added_to(name: str, value: str) -> str:
    """What `export_line` would make of this process's own variable."""
    return ":".join(filter(None, [os.environ.get(name), value]))


def export_line(name: str, value: str) -> str:
    """Adds to a colon-separated variable, keeping what it already holds."""
    return f'export {name}="${{{name}:+${name}:}}"{shlex.quote(value)}'
