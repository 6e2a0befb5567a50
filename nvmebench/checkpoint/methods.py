"""The ways of saving a checkpoint. The code that is printed for the user is the code that is timed."""

import re

from nvmebench.errors import InputError
from nvmebench.search.protocol import Candidate
from nvmebench.settings import Setting

BASELINE = "ddp-torch-save"
FAST_WRITER = "ddp-fast-writer"
CEILING = "aio-ceiling"
DISTRIBUTED = (
    *(f"fsdp2-save-t{threads}-{layout}" for threads in (1, 2, 4) for layout in ("rank", "tensor")),
    *(f"fsdp2-async-t{threads}-rank" for threads in (1, 4)),
)
_DISTRIBUTED_KEY = re.compile(r"fsdp2-(save|async)-t(\d+)-(rank|tensor)")
_NAMES = {
    BASELINE: "DDP, torch.save on rank 0",
    FAST_WRITER: "DDP, DeepSpeed's FastFileWriter",
    CEILING: "aio_handle (the drive's ceiling, not a checkpoint format)",
}

_DDP = """\
import os
import torch
{imports}
def save(model, optimizer, path):
    if torch.distributed.get_rank() == 0:
        state = {{"model": model.module.state_dict(), "optimizer": optimizer.state_dict()}}
{write}

def load(model, optimizer, path):
    state = torch.load(path, map_location="cpu")
    model.module.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
"""
_TORCH_SAVE = """\
        with open(path, "wb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())"""
_FAST_IMPORTS = """\
from deepspeed.io import FastFileWriter, FastFileWriterConfig
from deepspeed.ops.op_builder import AsyncIOBuilder

handle = AsyncIOBuilder().load().aio_handle({arguments})
buffer = handle.new_cpu_locked_tensor({buffer_bytes}, torch.empty(0, dtype=torch.uint8))
"""
_FAST_SAVE = """\
        file = FastFileWriter(path, FastFileWriterConfig(handle, buffer))  # It never truncates: use a new path.
        torch.save(state, file, _use_new_zipfile_serialization=False)
        file.close()
        with open(path, "rb") as written:
            os.fsync(written.fileno())"""
_DCP = """\
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

def save(model, optimizer, path):
    weights, moments = get_state_dict(model, optimizer)
    writer = dcp.FileSystemWriter(path, thread_count={threads}, single_file_per_rank={per_rank}, sync_files=True)
    {call}({{"model": weights, "optimizer": moments}}, storage_writer=writer){remark}

def load(model, optimizer, path):
    weights, moments = get_state_dict(model, optimizer)
    state = {{"model": weights, "optimizer": moments}}
    dcp.load(state, checkpoint_id=path)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
"""


def _distributed(key: str) -> tuple[bool, int, bool]:
    """(in the background, threads, one file for each rank and thread)"""
    match = _DISTRIBUTED_KEY.fullmatch(key)
    if not match:
        raise InputError(f"{key!r} does not name a way of saving checkpoints.")
    return match[1] == "async", int(match[2]), match[3] == "rank"


def describe(key: str) -> str:
    if key in _NAMES:
        return _NAMES[key]
    background, threads, per_rank = _distributed(key)
    layout = "file per rank" if per_rank else "file per tensor"
    return f"FSDP2, {'async_save' if background else 'dcp.save'}, {threads} thread{'s' * (threads > 1)}, {layout}"


def candidate(key: str) -> Candidate:
    """Without factors, so that each method is judged on its own samples."""
    threads = 1 if key in _NAMES else _distributed(key)[1]
    return Candidate(key, (), threads, eligible=key != CEILING)


def snippet(key: str, aio: Setting) -> str:
    """Python that defines `save` and `load`, each taking (model, optimizer, path)."""
    if key == BASELINE:
        return _DDP.format(imports="", write=_TORCH_SAVE)
    if key == FAST_WRITER:
        arguments = ", ".join(map(str, aio.handle_arguments))
        # Its double buffer must divide by 1024 bytes for each thread.
        imports = _FAST_IMPORTS.format(arguments=arguments, buffer_bytes=f"{aio.intra_op_parallelism} * 2**24")
        return _DDP.format(imports=imports, write=_FAST_SAVE)
    background, threads, per_rank = _distributed(key)
    call, remark = ("return dcp.async_save", "  # Durable after .result()") if background else ("dcp.save", "")
    return _DCP.format(threads=threads, per_rank=per_rank, call=call, remark=remark)
