"""The ways of saving a checkpoint. The code that is printed for the user is the code that is timed."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

from packaging.version import Version

from nvmebench.aio_setting import Setting
from nvmebench.drive.workers.messages import Message
from nvmebench.errors import InputError
from nvmebench.units import counted


@dataclass(frozen=True)
class Method:
    key: str
    name: str
    # Its name in a figure.
    label: str
    # The kind of job that it is for. None for what is no checkpoint format, and is only measured for comparison.
    job: Literal["DDP", "FSDP2"] | None
    threads: int = 1
    in_background: bool = False
    # One file for each rank and thread, instead of one for each tensor.
    file_per_rank: bool = True


def _distributed(threads: int, *, in_background: bool = False, file_per_rank: bool = True) -> Method:
    layout, call = "rank" if file_per_rank else "tensor", "async_save" if in_background else "dcp.save"
    key = f"fsdp2-{'async' if in_background else 'save'}-t{threads}-{layout}"
    parts = (f"FSDP2, {call},", f"{counted(threads, 'thread')}, file per {layout}")
    return Method(key, " ".join(parts), "\n".join(parts), "FSDP2", threads, in_background, file_per_rank)


BASELINE = Method("ddp-torch-save", "DDP, torch.save on rank 0", "DDP, torch.save on rank 0", "DDP")
FAST_WRITER = Method("ddp-fast-writer", "DDP, DeepSpeed's FastFileWriter", "DDP, FastFileWriter", "DDP")
CEILING = Method(
    "aio-ceiling",
    "aio_handle (the drive's ceiling, not a checkpoint format)",
    "aio_handle\n(the drive's ceiling)",
    None,
)
DISTRIBUTED = (
    *(_distributed(threads, file_per_rank=per_rank) for threads in (1, 2, 4) for per_rank in (True, False)),
    *(_distributed(threads, in_background=True) for threads in (1, 4)),
)
METHODS = {method.key: method for method in (BASELINE, *DISTRIBUTED, FAST_WRITER, CEILING)}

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
from types import SimpleNamespace
{imports}from deepspeed.io import FastFileWriter, FastFileWriterConfig
from deepspeed.ops.op_builder import AsyncIOBuilder

aio = AsyncIOBuilder().load().aio_handle({arguments})
buffer = aio.new_cpu_locked_tensor({threads} * 2**24, torch.empty(0, dtype=torch.uint8))
# The handle itself claims 512 bytes a thread, which fails on drives with 4096-byte sectors.
handle = SimpleNamespace(async_pwrite=aio.async_pwrite, wait=aio.wait, get_alignment=lambda: {threads} * 4096)
"""

_FAST_SAVE = """\
        file = FastFileWriter(path, FastFileWriterConfig(handle, buffer))
        file.save(state)
        file.close()  # This syncs."""

_WRITE_STORAGE = """
def write_storage(storage, file, is_real_file, save_size, element_size):
    # In place of torch's own way, which would copy every tensor twice more.
    file.write((storage.nbytes() // element_size).to_bytes(8, "little"))
    file.save_torch_storage_object_list([(storage, torch.uint8)], False)
"""
_OLDER_FAST_SAVE = """\
        open(path, "wb").close()  # The writer never truncates.
        file = FastFileWriter(path, FastFileWriterConfig(handle, buffer))
        with patch.object(torch.UntypedStorage, "_write_file", write_storage):
            torch.save(state, file, _use_new_zipfile_serialization=False)
        file.close()
        with open(path, "rb") as written:
            os.fsync(written.fileno())"""
_CPU_GROUP = """
@functools.cache
def cpu_group():  # async_save needs one, and a job with only NCCL has none.
    return torch.distributed.new_group(backend="gloo")
"""
_DCP = """\
{imports}import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
{helper}
def save(model, optimizer, path):
    weights, moments = get_state_dict(model, optimizer)
    writer = dcp.FileSystemWriter(path, thread_count={threads}, single_file_per_rank={per_rank}, sync_files=True)
    {call}({{"model": weights, "optimizer": moments}}, storage_writer=writer{end}

def load(model, optimizer, path):
    weights, moments = get_state_dict(model, optimizer)
    state = {{"model": weights, "optimizer": moments}}
    dcp.load(state, checkpoint_id=path)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
"""


def method_of(key: str) -> Method:
    if key not in METHODS:
        raise InputError(f"{key!r} does not name a way of saving checkpoints. Upgrade nvmebench, or measure again.")
    return METHODS[key]


def writer_saves(deepspeed: Version | None) -> bool:
    """Whether FastFileWriter lays the file out itself. Before, it needed an operator that only GPUs have."""
    return deepspeed is not None and deepspeed >= Version("0.20.4")


def snippet(method: Method, aio: Setting, deepspeed: Version | None) -> str:
    """Python that defines `save` and `load`, each taking (model, optimizer, path)."""
    if method == BASELINE:
        return _DDP.format(imports="", write=_TORCH_SAVE)
    if method == FAST_WRITER:
        arguments = ", ".join(map(str, aio.handle_arguments))
        imports = partial(_FAST_IMPORTS.format, arguments=arguments, threads=aio.intra_op_parallelism)
        if writer_saves(deepspeed):
            return _DDP.format(imports=imports(imports=""), write=_FAST_SAVE)
        patching = imports(imports="from unittest.mock import patch\n") + _WRITE_STORAGE
        return _DDP.format(imports=patching, write=_OLDER_FAST_SAVE)
    parts = {"imports": "", "helper": "", "call": "dcp.save", "end": ")"}
    if method.in_background:
        parts = {"imports": "import functools\nimport torch\n", "helper": _CPU_GROUP, "call": "return dcp.async_save"}
        parts["end"] = ", process_group=cpu_group())  # Durable after .result()"
    return _DCP.format(threads=method.threads, per_rank=method.file_per_rank, **parts)


class ServiceOptions(Message):
    layers: int
    width: int
    methods: tuple[str, ...]
    aio: Setting
    ranks_per_host: int


class SharedFolder(Message):
    """From rank 0 to the others."""

    path: str


class TimeMethod(Message):
    key: str
    op: str
