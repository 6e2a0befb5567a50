"""The GPUs that a job would see and the GPUDirect Storage stack, found without loading CUDA, ROCm or oneAPI."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path
from typing import Any

from nvmebench.errors import InputError
from nvmebench.findings import Finding
from nvmebench.host.sysfs import ROOT, read_value
from nvmebench.units import MIB, format_size

_INSTALL = "Install NVIDIA's nvidia-gds package; without root, point CUDA_HOME at a CUDA toolkit that has cuFile."
# Older releases of gdscheck say Supported or Unsupported. Newer ones list the ways, of which `compat` is the fallback.
_DIRECT_WORDS = {"supported", "nvfs", "p2pdma", "c2c"}
_TIMEOUT_SECONDS = 30
_OCCUPIED_BYTES = 1024 * MIB
_OCCUPIED_PERCENT = 20
_INTEL, _INTEGRATED_SLOT = "0x8086", "0000:00:02.0"


@dataclass(frozen=True)
class KernelPath:
    """Whether NVMe drives can transfer straight to a GPU. None if only nvidia-fs is known to be there."""

    is_direct: bool | None
    evidence: str


def cuda_home() -> Path:
    """Where torch, and so DeepSpeed's builder, looks for the toolkit."""
    nvcc = shutil.which("nvcc")
    named = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    return Path(named) if named else Path(nvcc).parents[1] if nvcc else Path("/usr/local/cuda")


def cufile_library() -> Path | None:
    return next((path for lib in ("lib64", "lib") if (path := cuda_home() / lib / "libcufile.so").exists()), None)


def _gdscheck() -> str:
    """It prints its rows also where it ends with an error."""
    command = [shutil.which("gdscheck") or str(cuda_home() / "gds/tools/gdscheck"), "-p"]
    env = {**os.environ, "CUFILE_LOGFILE_PATH": os.devnull}
    try:
        return subprocess.run(command, capture_output=True, errors="replace", env=env, timeout=_TIMEOUT_SECONDS).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def kernel_path(root: Path = ROOT) -> KernelPath:
    printed = _gdscheck()
    if re.search(r"force_compat_mode\s*:\s*true", printed):
        return KernelPath(False, "gdscheck shows that force_compat_mode is on")
    rows = re.findall(r"(?m)^\s*(NVMe(?: P2PDMA)?)\s*:[ \t]*(.*\S)", printed)
    for name, value in rows:
        if _DIRECT_WORDS & set(re.findall(r"\w+", value.lower())):
            return KernelPath(True, f"gdscheck lists {name} as {value}")
    if rows:
        return KernelPath(False, f"gdscheck lists {rows[-1][0]} as {rows[-1][1]}")
    if (root / "proc/driver/nvidia-fs").is_dir():
        return KernelPath(None, "nvidia-fs is loaded")
    return KernelPath(False, "neither nvidia-fs nor P2PDMA support was found")


def gds_findings(*, has_gpu: bool, needed: bool) -> list[Finding]:
    """DeepSpeed's own `GDSBuilder().is_compatible()` is no help: it says True on a machine without a GPU."""
    if library := cufile_library():
        cufile = Finding("ok", "cuFile", str(library), code="cufile")
    else:
        seen = f"cuFile (libcufile.so), which GDS needs, is not in {cuda_home()}."
        cufile = Finding("error" if needed else "note", "cuFile", seen, _INSTALL, code="cufile")
    path = kernel_path() if has_gpu else KernelPath(False, "there is no GPU")
    if path.is_direct:
        return [cufile, Finding("ok", "GDS driver", f"{path.evidence}.", code="gds-driver")]
    if path.is_direct is None:
        seen = f"{path.evidence}, but without gdscheck it is unknown whether the NVMe driver works with it."
        return [cufile, Finding("note", "GDS driver", seen, "`sweep --engine gds` finds out.", code="gds-driver")]
    seen = f"cuFile would fall back to copying through RAM: {path.evidence}."
    fix = "It needs nvidia-fs with an NVMe driver that supports it, or P2PDMA. Both take root to set up."
    return [cufile, Finding("warning" if needed else "note", "GDS driver", seen, fix, code="gds-driver")]


@dataclass(frozen=True)
class Gpu:
    index: str
    uuid: str
    name: str
    used_bytes: int = 0
    percent_busy: int = 0
    # 0 where the driver does not say.
    total_bytes: int = 0

    @property
    def occupation(self) -> str | None:
        if self.used_bytes < _OCCUPIED_BYTES and self.percent_busy < _OCCUPIED_PERCENT:
            return None
        return f"GPU {self.index} has {format_size(self.used_bytes)} in use and is {self.percent_busy}% busy"


def _selected(gpus: Sequence[Gpu], variable: str) -> list[Gpu]:
    """In the variable's order. As in CUDA, the list ends at the first entry that names nothing."""

    def named(name: str) -> list[Gpu]:
        return [gpu for gpu in gpus if name == gpu.index or (name[:1].isalpha() and gpu.uuid.startswith(name))]

    if variable not in os.environ:
        return list(gpus)
    return [found[0] for found in takewhile(bool, (named(name.strip()) for name in os.environ[variable].split(",")))]


def _nvidia_device(nvml: Any, handle: Any, index: int) -> Gpu:
    """A MIG instance has no figure for how busy it is, and memory that is shared with the CPU has none for its size."""
    gpu = Gpu(str(index), nvml.nvmlDeviceGetUUID(handle), nvml.nvmlDeviceGetName(handle))
    with suppress(nvml.NVMLError):
        # The first version of this call counts what the driver reserves as used.
        memory = nvml.nvmlDeviceGetMemoryInfo(handle, nvml.nvmlMemory_v2)
        gpu = replace(gpu, used_bytes=memory.used, total_bytes=memory.total)
    with suppress(nvml.NVMLError):
        gpu = replace(gpu, percent_busy=nvml.nvmlDeviceGetUtilizationRates(handle).gpu)
    return gpu


def _mig_instances(nvml: Any, handle: Any, whole: Gpu) -> Iterator[Gpu]:
    """Each under its own UUID, and under the name that it had before driver 470."""
    with suppress(nvml.NVMLError):
        for slot in range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
            with suppress(nvml.NVMLError):  # The slot is empty.
                instance = nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, slot)
                yield (gpu := _nvidia_device(nvml, instance, int(whole.index)))
                ids = nvml.nvmlDeviceGetGpuInstanceId(instance), nvml.nvmlDeviceGetComputeInstanceId(instance)
                yield replace(gpu, uuid=f"MIG-{whole.uuid}/{ids[0]}/{ids[1]}")


def _nvidia_gpus() -> list[Gpu]:
    import pynvml as nvml

    gpus: list[Gpu] = []
    instances: list[Gpu] = []
    with suppress(nvml.NVMLError):
        nvml.nvmlInit()
        for index in range(nvml.nvmlDeviceGetCount()):
            with suppress(nvml.NVMLError):  # A cgroup may keep it from us.
                handle = nvml.nvmlDeviceGetHandleByIndex(index)
                whole = _nvidia_device(nvml, handle, len(gpus))
                own = list(_mig_instances(nvml, handle, whole))
                gpus.append(replace(own[0], uuid=whole.uuid) if own else whole)
                instances += own
        nvml.nvmlShutdown()
    selected = _selected([*gpus, *instances], "CUDA_VISIBLE_DEVICES") if "CUDA_VISIBLE_DEVICES" in os.environ else gpus
    # A job can use only one MIG instance, and then no other GPU.
    divided = {instance.index for instance in instances}
    return [gpu for gpu in selected if gpu.index in divided][:1] or selected


def _properties(folder: Path) -> dict[str, int]:
    pairs = (line.partition(" ") for line in read_value(folder / "properties").splitlines())
    return {name: int(value) for name, _, value in pairs if value.isdecimal()}


def _amd_gpus(root: Path) -> list[Gpu]:
    gpus: list[Gpu] = []
    for node in sorted((root / "sys/class/kfd/kfd/topology/nodes").glob("[0-9]*"), key=lambda node: int(node.name)):
        found = _properties(node)
        # CPUs are nodes too, and a container has the device files of only its own GPUs.
        if found.get("simd_count") and (root / f"dev/dri/renderD{found.get('drm_render_minor')}").exists():
            total = _properties(node / "mem_banks/0").get("size_in_bytes", 0)
            gpus.append(Gpu(str(len(gpus)), f"GPU-{found.get('unique_id', 0):016x}", "AMD GPU", total_bytes=total))
    left = [replace(gpu, index=str(index)) for index, gpu in enumerate(_selected(gpus, "ROCR_VISIBLE_DEVICES"))]
    return _selected(left, "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in os.environ else "CUDA_VISIBLE_DEVICES")


def _intel_gpus(root: Path) -> list[Gpu]:
    """torch sees each tile as a device, unless it is told to see whole cards."""
    count, whole_cards = 0, os.environ.get("ZE_FLAT_DEVICE_HIERARCHY") == "COMPOSITE"
    for node in (root / "dev/dri").glob("renderD*"):
        device = root / "sys/class/drm" / node.name / "device"
        if read_value(device / "vendor") == _INTEL and device.resolve().name != _INTEGRATED_SLOT:
            tiles = [*device.glob("tile[0-9]*"), *device.glob("drm/card*/gt/gt[0-9]*")]
            count += 1 if whole_cards else max(1, len(tiles))
    mask = os.environ.get("ZE_AFFINITY_MASK")
    return [Gpu(str(index), "", "Intel GPU") for index in range(count and (len(mask.split(",")) if mask else count))]


def _torch_has(backend: str) -> bool:
    """A GPU counts only if the installed torch was built for it."""
    spec = find_spec("torch")
    return bool(spec and spec.origin and Path(spec.origin).with_name("lib").joinpath(f"libtorch_{backend}.so").exists())


def visible_gpus(root: Path = ROOT) -> list[Gpu]:
    """Those of torch.cuda, which are NVIDIA's or AMD's, in its order."""
    return _amd_gpus(root) if _torch_has("hip") else _nvidia_gpus()


def job_gpus(root: Path = ROOT) -> list[Gpu]:
    """A job has a rank for each. They may also be Intel's, on which nvmebench itself runs nothing."""
    return _intel_gpus(root) if _torch_has("xpu") else visible_gpus(root)


def least_gpu_memory_bytes() -> int | None:
    """None without a GPU."""
    least = min((gpu.total_bytes for gpu in job_gpus()), default=None)
    if least == 0:
        raise InputError("The driver does not say how much memory the GPUs have. Give --gpu-memory.")
    return least


def gpu_findings(*, need_gpu: bool = False, need_gds: bool = False) -> list[Finding]:
    is_needed = need_gpu or need_gds
    if gpus := visible_gpus() if is_needed else job_gpus():
        found = Finding("ok", "GPU", ", ".join(f"{gpu.index}: {gpu.name}" for gpu in gpus), code="gpu")
    elif is_needed:
        fix = "Check nvidia-smi and CUDA_VISIBLE_DEVICES, or measure with --engine aio --device cpu."
        found = Finding("error", "GPU", "No NVIDIA GPU is visible.", fix, code="gpu")
    else:
        found = Finding("note", "GPU", "No GPU is visible. Only GDS and --device cuda need one.", code="gpu")
    return [found, *gds_findings(has_gpu=bool(gpus), needed=need_gds)]
