"""Loading DeepSpeed's async_io operator."""

from typing import Any

from nvmebench.drive.workers.child.service import Service
from nvmebench.drive.workers.messages import Message, Nothing

_loaded: Any = None


def load_aio() -> Any:
    """Compiles it if DeepSpeed's cache does not have it."""
    global _loaded
    if _loaded is None:
        from deepspeed.ops.op_builder import AsyncIOBuilder

        _loaded = AsyncIOBuilder().load(verbose=False)
    return _loaded


class OperatorService(Service[Nothing]):
    """Only builds and loads the operator."""

    def prepare(self) -> None:
        import deepspeed  # noqa: F401

    def load(self) -> None:
        load_aio()

    def handle(self, command: Message) -> Message:
        return Nothing()
