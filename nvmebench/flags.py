"""What all commands' options have in common.

A command's options are one pydantic model, whose fields each carry a `Flag`. The command line, the arguments of the
Python function, validation, the command that a run stores and the check on resuming all follow from that model.
"""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator

from nvmebench.arguments import argument, parse_flag, parse_path
from nvmebench.knobs import flag_of
from nvmebench.observer import SILENT, Observer
from nvmebench.units import parse_duration, parse_size, short_size

# The name of the argument that holds a user's launch line, which is typed last, after `--`.
LAUNCH_LINE = "COMMAND"

Model = TypeVar("Model", bound="Options")
T = TypeVar("T")


@dataclass(frozen=True)
class Flag:
    # Takes the text that the user typed, or a Python value, or what it has returned before. Raises InputError.
    # It also reads a stored run's value back, perhaps on another machine, so it must not look at the disk.
    parse: Callable[[object], Any]
    # None keeps the option off the command line.
    help: str | None = ""
    metavar: str | None = None
    # `--name`, or a positional argument's NAME. By default it is the field's name with hyphens.
    name: str = ""
    # Gives the text that `parse` reads back.
    spell: Callable[[Any], str] = str
    # Whether it takes any number of values: a flag that may be repeated, or the rest of the positional arguments.
    many: bool = False
    # "fixed": a resumed run refuses another value. "stored": the command itself judges another value, as it does for
    # a file by its content. "momentary": it is about this one call, and is not stored.
    role: Literal["fixed", "stored", "momentary"] = "fixed"

    @property
    def is_positional(self) -> bool:
        return not self.name.startswith("-")

    @property
    def is_switch(self) -> bool:
        return self.parse is parse_flag


def switch(help: str, **more: Any) -> Flag:
    return Flag(parse_flag, help, **more)


def size_flag(help: str, **more: Any) -> Flag:
    return Flag(parse_size, help, "SIZE", spell=short_size, **more)


def duration_flag(help: str, **more: Any) -> Flag:
    return Flag(parse_duration, help, "TIME", spell="{:g}s".format, **more)


class Options(BaseModel):
    """None means not given."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, protected_namespaces=())

    @classmethod
    @cache
    def flags(cls) -> Mapping[str, Flag]:
        """By field, with the command's own before those that it inherits."""
        names = (name for each in cls.__mro__ for name in inspect.get_annotations(each) if name in cls.model_fields)
        found = {name: cls.model_fields[name].metadata[-1] for name in names}
        return {name: replace(flag, name=flag.name or flag_of(name)) for name, flag in found.items()}

    @field_validator("*", mode="plain")
    @classmethod
    def _parse(cls, value: object, info: ValidationInfo) -> object:
        assert info.field_name
        flag = cls.flags()[info.field_name]
        field = cls.model_fields[info.field_name]
        return field.default if value is None and not field.is_required() else argument(flag.name, value, flag.parse)

    def given(self) -> dict[str, Any]:
        """The values that differ from their defaults, by field."""
        fields = type(self).model_fields
        return {name: getattr(self, name) for name in self.flags() if getattr(self, name) != fields[name].default}

    def with_values(self: Model, **values: object) -> Model:
        """The values must be parsed ones."""
        return self.model_copy(update=values)

    def as_stored(self: Model) -> Model:
        momentary = (name for name, flag in self.flags().items() if flag.role == "momentary")
        return self.with_values(**{name: type(self).model_fields[name].default for name in momentary})

    def words(self) -> list[str]:
        """The options that were given, as they are typed."""
        flags, positional, named, launch_line = self.flags(), list[str](), list[str](), list[str]()
        for name, value in self.given().items():
            flag = flags[name]
            texts = [flag.spell(each) for each in (value if flag.many else [value])]
            if flag.name == LAUNCH_LINE:
                launch_line = ["--", *texts]
            elif flag.is_positional:
                positional += texts
            elif flag.help is not None:
                named += [flag.name] if flag.is_switch else [word for text in texts for word in (flag.name, text)]
        return [*positional, *named, *launch_line]


class RunOptions(Options):
    """Those of every command that makes a run."""

    out: Annotated[
        Path | None, Flag(parse_path, "Run folder. [default: nvmebench-runs/<time>]", "RUN", role="momentary")
    ] = None


class ResumableOptions(RunOptions):
    resume: Annotated[Path | None, Flag(parse_path, "Continue a run that was stopped.", "RUN", role="momentary")] = None
    allow_busy: Annotated[bool, switch("Run even if the drive or a needed GPU is in use.", role="momentary")] = False


class BudgetedOptions(ResumableOptions):
    time_budget: Annotated[
        float | None, duration_flag("Hard limit on the command's time, such as 45s or 2m.", role="stored")
    ] = None
    write_budget: Annotated[int | None, size_flag("Hard limit on bytes written.", role="stored")] = None


def with_keywords(
    name: str,
    command: Callable[[Model, Observer], T],
    model: type[Model],
    *positional: str,
    without: Collection[str] = (),
) -> Callable[..., T]:
    """A command as the public function `nvmebench.NAME`, which takes the model's fields and an `observer`."""
    named = [field for field in model.flags() if field not in (*positional, *without)]

    def parameter(name: str, kind: Any) -> inspect.Parameter:
        field = model.model_fields[name]
        return inspect.Parameter(name, kind, default=inspect.Parameter.empty if field.is_required() else field.default)

    signature = inspect.Signature(
        [
            *(parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in positional),
            *(parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in named),
            inspect.Parameter("observer", inspect.Parameter.KEYWORD_ONLY, default=SILENT),
        ]
    )

    def function(*arguments: object, **keywords: object) -> T:
        values = signature.bind(*arguments, **keywords).arguments
        observer = values.pop("observer", SILENT)
        return command(model(**values), observer)

    vars(function)["__signature__"] = signature
    function.__name__ = function.__qualname__ = name
    function.__module__, function.__doc__ = "nvmebench", command.__doc__
    return function
