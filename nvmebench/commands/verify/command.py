"""Choosing the kind of `verify`, by the options or by the run that they resume."""

from typing import Any

from nvmebench.commands.options import VerifyOptions
from nvmebench.commands.verify.comparison import VERIFY_COMMAND, compare_on_own_job, compare_on_synthetic_job
from nvmebench.commands.verify.proof import PROOF, prove
from nvmebench.flags import with_keywords
from nvmebench.observer import Observer
from nvmebench.runs.active import RunResult
from nvmebench.runs.folder import find_run, kind_of


def verify(options: VerifyOptions, observer: Observer) -> RunResult[Any, Any]:
    """Alternate two configs in fresh launches. Without `against`, the other side has DeepSpeed's aio defaults.

    The job is the one that `command` launches, or else a synthetic one.
    """
    resumed = kind_of(find_run(options.resume)) if options.resume else None
    if options.checkpoint or resumed == PROOF.name:
        return prove(options, observer)
    if options.command or resumed == VERIFY_COMMAND.name:
        return compare_on_own_job(options, observer)
    return compare_on_synthetic_job(options, observer)


verify_config = with_keywords("verify_config", verify, VerifyOptions, "config", without=["checkpoint"])
verify_checkpoint = with_keywords(
    "verify_checkpoint",
    prove,
    VerifyOptions,
    "config",
    without=["checkpoint", "command", "against", "pairs", "inference", "unguarded"],
)
