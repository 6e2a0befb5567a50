"""Having the installed transformers build models in a child process: what it is asked, and what it answers."""

import json
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from nvmebench.host.toolchain import child_environment
from nvmebench.zero.models.model import Model


@dataclass(frozen=True)
class Request:
    # The model's config.json.
    config: dict[str, Any]
    training: bool = True
    # Arguments of peft's LoraConfig.
    lora: dict[str, Any] | None = None


@dataclass(frozen=True)
class Answer:
    model: Model | None = None
    # Why there is no model, as a clause.
    failure: str = ""
    # Whether peft added the adapters that were asked for.
    has_adapters: bool = False


ANSWER = TypeAdapter(Answer)


# Importing torch from a cold network file system takes minutes.
_START_SECONDS, _SECONDS_EACH = 240, 60
# Without the Hub, a config can make transformers fetch neither a backbone nor a kernel's code.
_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "USE_HUB_KERNELS": "NO",
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "TRANSFORMERS_VERBOSITY": "error",
}
_built: dict[str, Answer] = {}


def _run_child(requests: Sequence[str], folder: str) -> str:
    """Returns why it would have left a request unanswered."""
    seconds = _START_SECONDS + _SECONDS_EACH * len(requests)
    with suppress(subprocess.TimeoutExpired):
        # `-m` imports from the working directory, so that must not be a model's folder.
        done = subprocess.run(
            [sys.executable, "-m", "nvmebench.zero.models.child.main"],
            input="\n".join(requests),
            capture_output=True,
            text=True,
            errors="replace",
            cwd=folder,
            env=child_environment(_ENVIRONMENT),
            timeout=seconds,
        )
        if done.returncode < 0:
            return f"transformers was ended by {signal.Signals(-done.returncode).name} while building it"
        last_line = done.stderr.strip().rpartition("\n")[2]
        return f"transformers did not start ({last_line})"
    return f"transformers did not build it within {seconds} seconds"


def build_models(requests: Sequence[Request]) -> list[Answer]:
    """Importing transformers takes seconds, so one child answers them all, and its answers are remembered."""
    texts = [json.dumps(asdict(request)) for request in requests]
    new = [text for text in dict.fromkeys(texts) if text not in _built]
    failure = ""
    if new:
        with tempfile.TemporaryDirectory(prefix="nvmebench-") as folder:
            failure = _run_child(new, folder)
            for number, text in enumerate(new):
                with suppress(FileNotFoundError):
                    _built[text] = ANSWER.validate_json(Path(folder, f"{number}.json").read_bytes())
    return [_built.get(text) or Answer(failure=failure) for text in texts]
