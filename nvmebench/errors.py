"""The failures that users see. Each message names what was found and what to do."""


class NvmebenchError(Exception):
    """The job could not be done."""

    exit_code = 1


class InputError(NvmebenchError):
    """An argument or an input file is wrong."""

    exit_code = 2


class Interrupted(KeyboardInterrupt):
    """A signal stopped a run; the message says what was kept."""
