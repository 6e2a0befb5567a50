"""Benchmark and tune DeepSpeed's DeepNVMe I/O.

The public names load on first use, so that importing the package costs nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from nvmebench.commands.apply.command import apply_settings as apply_settings
    from nvmebench.commands.apply.command import tuned_config as tuned_config
    from nvmebench.commands.check import check_config as check_config
    from nvmebench.commands.checkpoint.command import time_checkpoints as time_checkpoints
    from nvmebench.commands.doctor import diagnose as diagnose
    from nvmebench.commands.init import init_config as init_config
    from nvmebench.commands.kinds import load_run as load_run
    from nvmebench.commands.optimize.command import optimize_job as optimize_job
    from nvmebench.commands.options import SweepOptions as SweepOptions
    from nvmebench.commands.options import TuneOptions as TuneOptions
    from nvmebench.commands.profile.command import profile_job as profile_job
    from nvmebench.commands.recheck.command import recheck_run as recheck_run
    from nvmebench.commands.report import write_report as write_report
    from nvmebench.commands.sweep.command import run_sweep as run_sweep
    from nvmebench.commands.tune.command import import_logs as import_logs
    from nvmebench.commands.tune.command import run_tune as run_tune
    from nvmebench.commands.verify.command import verify_checkpoint as verify_checkpoint
    from nvmebench.commands.verify.command import verify_config as verify_config
    from nvmebench.errors import InputError as InputError
    from nvmebench.errors import NvmebenchError as NvmebenchError
    from nvmebench.in_scripts import enable as enable
    from nvmebench.in_scripts import nvme_fp32_state_dict as nvme_fp32_state_dict
    from nvmebench.in_scripts import restore_nvme_optimizer as restore_nvme_optimizer

_HOMES = {
    "InputError": "errors",
    "NvmebenchError": "errors",
    "SweepOptions": "commands.options",
    "TuneOptions": "commands.options",
    "apply_settings": "commands.apply.command",
    "check_config": "commands.check",
    "diagnose": "commands.doctor",
    "enable": "in_scripts",
    "import_logs": "commands.tune.command",
    "init_config": "commands.init",
    "load_run": "commands.kinds",
    "nvme_fp32_state_dict": "in_scripts",
    "optimize_job": "commands.optimize.command",
    "profile_job": "commands.profile.command",
    "recheck_run": "commands.recheck.command",
    "restore_nvme_optimizer": "in_scripts",
    "run_sweep": "commands.sweep.command",
    "run_tune": "commands.tune.command",
    "time_checkpoints": "commands.checkpoint.command",
    "tuned_config": "commands.apply.command",
    "verify_checkpoint": "commands.verify.command",
    "verify_config": "commands.verify.command",
    "write_report": "commands.report",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'nvmebench' has no attribute {name!r}")
    return getattr(import_module(f"nvmebench.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(_HOMES)
