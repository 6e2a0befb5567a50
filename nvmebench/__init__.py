"""Benchmark and tune DeepSpeed's DeepNVMe I/O.

The public names load on first use, so that importing the package costs nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from nvmebench.advice.apply import apply_settings as apply_settings
    from nvmebench.advice.apply import tuned_config as tuned_config
    from nvmebench.advice.check import check_config as check_config
    from nvmebench.advice.doctor import diagnose as diagnose
    from nvmebench.advice.init import init_config as init_config
    from nvmebench.errors import InputError as InputError
    from nvmebench.errors import NvmebenchError as NvmebenchError
    from nvmebench.experiments.aio.importing import import_logs as import_logs
    from nvmebench.experiments.aio.options import SweepOptions as SweepOptions
    from nvmebench.experiments.aio.recheck.planning import recheck_run as recheck_run
    from nvmebench.experiments.aio.sweep import run_sweep as run_sweep
    from nvmebench.experiments.aio.tune import TuneOptions as TuneOptions
    from nvmebench.experiments.aio.tune import run_tune as run_tune
    from nvmebench.experiments.checkpoint.experiment import time_checkpoints as time_checkpoints
    from nvmebench.experiments.optimize.planning import optimize_job as optimize_job
    from nvmebench.experiments.profile.planning import profile_job as profile_job
    from nvmebench.experiments.reporting import write_report as write_report
    from nvmebench.experiments.steps.proof.planning import verify_checkpoint as verify_checkpoint
    from nvmebench.experiments.steps.verify import verify_config as verify_config
    from nvmebench.experiments.stored import load_run as load_run
    from nvmebench.in_scripts import enable as enable
    from nvmebench.in_scripts import nvme_fp32_state_dict as nvme_fp32_state_dict
    from nvmebench.in_scripts import restore_nvme_optimizer as restore_nvme_optimizer

_HOMES = {
    "InputError": "errors",
    "NvmebenchError": "errors",
    "SweepOptions": "experiments.aio.options",
    "TuneOptions": "experiments.aio.tune",
    "apply_settings": "advice.apply",
    "check_config": "advice.check",
    "diagnose": "advice.doctor",
    "enable": "in_scripts",
    "import_logs": "experiments.aio.importing",
    "init_config": "advice.init",
    "load_run": "experiments.stored",
    "nvme_fp32_state_dict": "in_scripts",
    "optimize_job": "experiments.optimize.planning",
    "profile_job": "experiments.profile.planning",
    "recheck_run": "experiments.aio.recheck.planning",
    "restore_nvme_optimizer": "in_scripts",
    "run_sweep": "experiments.aio.sweep",
    "run_tune": "experiments.aio.tune",
    "time_checkpoints": "experiments.checkpoint.experiment",
    "tuned_config": "advice.apply",
    "verify_checkpoint": "experiments.steps.proof.planning",
    "verify_config": "experiments.steps.verify",
    "write_report": "experiments.reporting",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'nvmebench' has no attribute {name!r}")
    return getattr(import_module(f"nvmebench.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(_HOMES)
