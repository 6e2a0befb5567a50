"""An engine in a process of its own, since cuFile can only be set up once in a process.

This module is both the proxy that a rank holds and the main program at its other end.
"""

from collections.abc import Mapping
from pathlib import Path

from nvmebench.aio_setting import Setting
from nvmebench.drive.child import messages
from nvmebench.drive.child.engine import Engine, make_engine
from nvmebench.drive.child.messages import Seals
from nvmebench.drive.child.timing import DataError, describe_failure
from nvmebench.drive.messages import AioOptions, Failed
from nvmebench.drive.workers.child.startup import connect_to_parent
from nvmebench.drive.workers.messages import Channel, ChannelClosed, Message, Nothing, expect
from nvmebench.drive.workers.process import ChildProcess


class SubprocessFailed(RuntimeError):
    """The engine's process raised or ended."""


class SubprocessEngine:
    def __init__(self, env: Mapping[str, str]) -> None:
        self._child = ChildProcess(__name__, Path.cwd(), env)

    def _call(self, command: Message) -> Message:
        try:
            self._child.send(command)
            reply = self._child.receive()
        except ChannelClosed:
            raise SubprocessFailed(f"its process {self._child.exit_summary()}") from None
        if isinstance(reply, Failed):
            raise DataError(reply.error) if reply.wrong_data else SubprocessFailed(reply.error)
        return reply

    def begin(self, options: AioOptions, gpu: int | None, setting: Setting) -> None:
        self._call(messages.Begin(options=options, gpu=gpu, setting=setting))

    def adopt_files(self, size_bytes: int, file_sets: int, seals: Seals) -> None:
        self._call(messages.AdoptFiles(size_bytes=size_bytes, file_sets=file_sets, seals=seals))

    def arm(self, setting: Setting, op: str) -> None:
        self._call(messages.Arm(setting=setting, op=op))

    def run(self) -> tuple[float, float]:
        elapsed = expect(messages.Ran, self._call(messages.Run()))
        return elapsed.seconds, elapsed.cpu_seconds

    def verify(self, *, read_follows: bool = False) -> None:
        self._call(messages.Verify(read_follows=read_follows))

    def seals(self) -> Seals:
        return expect(messages.CurrentSeals, self._call(messages.GetSeals())).seals

    def stop(self) -> None:
        self._child.stop()


def _apply(engine: Engine, command: Message) -> Message:
    match command:
        case messages.AdoptFiles():
            engine.adopt_files(command.size_bytes, command.file_sets, command.seals)
        case messages.Arm():
            engine.arm(command.setting, command.op)
        case messages.Verify():
            engine.verify(read_follows=command.read_follows)
        case messages.Run():
            seconds, cpu_seconds = engine.run()
            return messages.Ran(seconds=seconds, cpu_seconds=cpu_seconds)
        case messages.GetSeals():
            return messages.CurrentSeals(seals=engine.seals)
    return Nothing()


def _serve(parent: Channel) -> None:
    while True:
        command = parent.receive()
        try:
            if isinstance(command, messages.Begin):
                engine = make_engine(command.options, command.gpu, command.setting)
            parent.send(_apply(engine, command))
        except Exception as error:
            parent.send(describe_failure(error))


if __name__ == "__main__":
    _serve(connect_to_parent())
