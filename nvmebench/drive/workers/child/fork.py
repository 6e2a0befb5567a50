"""A copy of this process, which starts in milliseconds because it need not import anything."""

import multiprocessing
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection

from nvmebench.drive.workers.messages import Channel
from nvmebench.signals import die_with_parent


def _main(serve: Callable[[Channel], None], connection: Connection) -> None:
    die_with_parent()
    serve(Channel(connection))


class ForkedProcess(Channel):
    """It has none of this process's threads, so it can use neither CUDA nor torch.distributed."""

    def __init__(self, serve: Callable[[Channel], None]) -> None:
        ours, theirs = multiprocessing.Pipe()
        super().__init__(ours)
        with theirs:
            self.process = multiprocessing.get_context("fork").Process(target=_main, args=(serve, theirs), daemon=True)
            self.process.start()

    def exit_summary(self) -> str:
        self.process.join()
        code = self.process.exitcode or 0
        return f"was ended by {signal.Signals(-code).name}." if code < 0 else f"exited with status {code}."

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.connection.close()
