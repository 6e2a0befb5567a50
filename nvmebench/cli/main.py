"""The entry point. It takes over the stop signals before it imports anything slow."""

import signal
import sys
import traceback
from types import FrameType

from nvmebench.errors import Interrupted
from nvmebench.signals import INTERRUPTED_STATUS, STOP_SIGNALS, received, uninterrupted


def _send_again_soon(number: int) -> None:
    signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(number))
    signal.setitimer(signal.ITIMER_REAL, 0.01)


def _interrupt(number: int, frame: FrameType | None) -> None:
    received.append(number)
    # Compiled modules, such as those of numpy and pandas, drop an exception that is raised while they are imported.
    if any(caller.f_code.co_filename.startswith("<frozen importlib.") for caller, _ in traceback.walk_stack(frame)):
        _send_again_soon(number)
        return
    # Once a plain KeyboardInterrupt has left an `exec`, `python -m` ignores our exit code.
    raise Interrupted


def _report_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
    """Python drops an exception in a finalizer or a callback, so an interruption there is sent again."""
    if isinstance(unraisable.exc_value, KeyboardInterrupt):
        _send_again_soon(signal.SIGINT)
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
