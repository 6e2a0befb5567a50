"""What a command runs on each rank."""

from abc import ABC, abstractmethod
from typing import Generic

from nvmebench.drive.workers.child.group import Group
from nvmebench.drive.workers.messages import Assignment, M, Message


class Service(ABC, Generic[M]):
    """The type parameter is that of its options. Its working directory is the rank's scratch folder."""

    def __init__(self, options: M, assignment: Assignment, group: Group) -> None:
        self.options = options
        self.assignment = assignment
        self.group = group

    def prepare(self) -> None:
        """Slow start-up that compiles nothing, such as imports. It counts against a time budget."""

    def load(self) -> None:
        """Whatever may have to compile. If it does, its time counts against no budget."""

    @abstractmethod
    def handle(self, command: Message) -> Message:
        """Every rank gets each command."""
