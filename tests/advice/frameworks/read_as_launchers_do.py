"""For each file, the config that accelerate's launcher and plugin, or transformers, hand to DeepSpeed, or the error.

A file is a script of one `accelerate launch` line, accelerate's own file, or the arguments of a Trainer.
"""

import json
import os
import shlex
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import yaml
from accelerate import Accelerator, DeepSpeedPlugin
from accelerate.commands import launch
from accelerate.state import AcceleratorState, GradientState
from deepspeed.runtime.zero.config import get_zero_config
from torch.distributed import run as torchrun
from torch.distributed.elastic.agent.server import WorkerSpec
from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig

PARSER = launch.launch_command_parser()


def in_a_rank(script_arguments):
    """With --deepspeed, the script makes the plugin itself, as TrainingArguments does."""
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):  # With these, it would wait for the other ranks.
        os.environ.pop(name, None)
    own = DeepSpeedPlugin(hf_ds_config=script_arguments[1]) if script_arguments else None
    plugin = Accelerator(deepspeed_plugin=own).state.deepspeed_plugin
    if plugin is None:
        raise RuntimeError("DeepSpeed is not started")
    get_zero_config(plugin.deepspeed_config)
    return plugin.deepspeed_config


def by_accelerate(words):
    """All of `accelerate launch` but starting the processes, and then what each process does."""
    arguments, configs = PARSER.parse_args(words), []

    def start_with_torchrun(given):
        WorkerSpec("rank", torchrun.config_from_args(given)[0].nproc_per_node, None, entrypoint="python")
        configs.append(in_a_rank(arguments.training_script_args))

    def start(command, environment, quiet):
        os.environ.update(environment)
        configs.append(in_a_rank(arguments.training_script_args))

    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ))
        stack.enter_context(mock.patch.object(torchrun, "run", start_with_torchrun))
        stack.enter_context(mock.patch.object(launch, "_run_subprocess", start))
        stack.enter_context(mock.patch("accelerate.utils.launch.is_port_in_use", return_value=False))
        launch.launch_command(arguments)
    return {"config": configs[0], "ranks": int(arguments.num_processes) // arguments.num_machines}


def by_transformers(path):
    config = HfTrainerDeepSpeedConfig(yaml.safe_load(Path(path).read_text())["deepspeed"]).config
    get_zero_config(config)
    return {"config": config}


def outcome(name):
    if name.endswith(".sh"):
        return by_accelerate(shlex.split(Path(name).read_text())[2:])
    if name.startswith("accelerate"):
        return by_accelerate(["--config_file", name, "train.py"])
    return by_transformers(name)


results = {}
for name in sys.argv[1:]:
    try:
        results[name] = outcome(name)
    except (Exception, SystemExit) as error:
        results[name] = {"error": f"{type(error).__name__}: {error}"}
print("RESULT", json.dumps(results))
