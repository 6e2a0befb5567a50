"""The typed messages between processes, and how they travel."""

import json
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, PlainSerializer

from nvmebench.host.ranks import RankInfo


class Message(BaseModel):
    """Define a subclass at the top level of a module that both ends can import."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


M = TypeVar("M", bound=Message)


def _tag(message: Message) -> dict[str, Any]:
    return {"module": type(message).__module__, "name": type(message).__name__, "fields": message.model_dump()}


def _untag(value: Any) -> Any:
    if isinstance(value, Message):
        return value
    kind = getattr(import_module(value["module"]), value["name"])
    if not issubclass(kind, Message):
        raise TypeError(f"{value['name']} is not a message")
    return kind.model_validate(value["fields"])


# A field that may hold a message of any type, which arrives as that type.
AnyMessage = Annotated[Message, PlainSerializer(_tag), BeforeValidator(_untag)]


def encode(message: Message) -> bytes:
    """JSON rather than pickle, since these bytes also cross the network between nodes.

    Python's own encoder keeps NaN, and paths that are not valid UTF-8.
    """
    return json.dumps(_tag(message)).encode()


def decode(data: bytes) -> Message:
    message: Message = _untag(json.loads(data))
    return message


def expect(kind: type[M], message: Message) -> M:
    if not isinstance(message, kind):
        raise TypeError(f"expected {kind.__name__}, got {message!r}")
    return message


class ChannelClosed(Exception):
    """The other end has gone."""


class Channel:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def send(self, message: Message) -> None:
        try:
            self.connection.send_bytes(encode(message))
        except OSError as error:
            raise ChannelClosed from error

    def receive(self) -> Message:
        try:
            return decode(self.connection.recv_bytes())
        except (EOFError, OSError) as error:
            raise ChannelClosed from error


class Nothing(Message):
    """The options of a service that has none, and the reply to a command that has no result."""


class Assignment(Message):
    """What differs between the workers of a run."""

    gpu: int | None = None
    counted_device: str = ""
    # The worker was started so that its buffers get huge pages, and has to turn them off for ordinary ones.
    has_huge_pages: bool = False


class Greeting(Message):
    """What a rank found where it runs, or why it cannot take part."""

    place: RankInfo | None = None
    failure: str | None = None


# From the parent to each of its workers, first.


class Start(Message):
    rank: int
    size: int
    # A file that the ranks meet through, or None to meet where torch's environment variables say.
    rendezvous_file: str | None
    assignment: Assignment
    greeting: Greeting


# From the parent to rank 0, which passes it on. `command` is one of the next three, or one that the service knows.


class Call(Message):
    command: AnyMessage
    timeout_seconds: float


class Greet(Message):
    pass


class Load(Message):
    # As `module:Class`.
    service: str
    options: AnyMessage


class Finish(Message):
    error: str | None = None


# From the workers to their parents.


class Loaded(Message):
    compile_seconds: float
    numa_node: int | None


class Replies(Message):
    """From rank 0: one reply for each rank."""

    replies: tuple[AnyMessage, ...]


class Busy(Message):
    """From the other ranks, so that a parent on another node knows how long to wait."""

    timeout_seconds: float


class LostRank(Message):
    rank: int


class Crashed(Message):
    """`error` is None if the process ended without a word."""

    error: str | None = None
    trace: str = ""
