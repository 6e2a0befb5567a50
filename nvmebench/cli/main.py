"""The entry point. It takes over the stop signals before it imports anything slow."""

import signal
import sys

from nvmebench.errors import Interrupted
from nvmebench.signals import INTERRUPTED_STATUS, STOP_SIGNALS, received, uninterrupted


def _interrupt(number: int, _: object) -> None:
    received.append(number)
    # Once a plain KeyboardInterrupt has left an `exec`, as during imports, `python -m` ignores our exit code.
    raise Interrupted


def _report_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
    """Python drops an exception in a finalizer or a callback, so an interruption there is sent again."""
    if isinstance(unraisable.exc_value, KeyboardInterrupt):
        signal.signal(signal.SIGALRM, _interrupt)
        signal.setitimer(signal.ITIMER_REAL, 0.01)
    else:
        sys.__unraisablehook__(unraisable)


def main() -> None:
    # The job of `run` inherits the signals that this process was told to ignore, unless they get a handler here.
    for number in () if sys.argv[1:2] == ["run"] else STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup keeps its meaning.
            signal.signal(number, _interrupt)
    sys.unraisablehook = _report_unraisable
    try:
        with uninterrupted():
            from nvmebench.cli.commands import cli
            from nvmebench.cli.output import prepare_streams

            prepare_streams()
        cli(prog_name="nvmebench")
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(INTERRUPTED_STATUS)
