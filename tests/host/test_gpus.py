"""Finding GPUs and the GDS stack, from what their drivers and tools say."""

import json
import sys

import pynvml
import pytest

from nvmebench.host import gpu
from nvmebench.host.gpu import gds_findings, kernel_path
from nvmebench.units import GIB
from tests.support.gpus import with_gdscheck
from tests.support.standin import pynvml as standin

WHOLE = [{"uuid": f"GPU-{name}", "total": size * GIB} for name, size in (("aa", 80), ("bb", 40))]
DIVIDED = {"uuid": "GPU-cc", "instances": [{"uuid": f"MIG-{size}", "total": size * GIB} for size in (10, 20)]}


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def test_the_stand_in_has_only_what_nvml_has():
    assert [name for name in vars(standin) if name.lower().startswith("nvml") and not hasattr(pynvml, name)] == []


@pytest.mark.parametrize(
    ("devices", "named", "gibs"),
    [
        (WHOLE, None, [80, 40]),
        (WHOLE, "1, 0", [40, 80]),
        (WHOLE, "GPU-b", [40]),
        (WHOLE, "0,-1,1", [80]),
        (WHOLE, "", []),
        (WHOLE, "NoDevFiles", []),
        ([*WHOLE, DIVIDED], "0,1", [80, 40]),
        ([DIVIDED], "MIG-20", [20]),
        ([DIVIDED], "MIG-GPU-cc/2/0", [20]),
        ([DIVIDED], "MIG-20,MIG-10", [20]),
        ([DIVIDED], "0", [10]),
        ([DIVIDED], None, [10]),
    ],
)
def test_nvidias_gpus_are_those_that_cuda_would_show(monkeypatch, devices, named, gibs):
    monkeypatch.setitem(sys.modules, "pynvml", standin)
    monkeypatch.setenv("STANDIN_GPUS", json.dumps(devices))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES") if named is None else monkeypatch.setenv("CUDA_VISIBLE_DEVICES", named)
    assert [one.total_bytes / GIB for one in gpu.job_gpus()] == gibs


@pytest.mark.parametrize(
    ("backend", "env", "count"),
    [
        ("hip", {}, 3),
        ("hip", {"ROCR_VISIBLE_DEVICES": "1,2", "HIP_VISIBLE_DEVICES": "1,2"}, 1),
        ("hip", {"CUDA_VISIBLE_DEVICES": "0,1"}, 2),
        ("xpu", {}, 4),
        ("xpu", {"ZE_FLAT_DEVICE_HIERARCHY": "COMPOSITE"}, 2),
        ("xpu", {"ZE_AFFINITY_MASK": "0,1,3"}, 3),
    ],
)
def test_amds_and_intels_gpus_count_as_ranks(monkeypatch, tmp_path, backend, env, count):
    nodes = tmp_path / "sys/class/kfd/kfd/topology/nodes"
    for number in range(5):  # A CPU, three GPUs, and one that belongs to another container.
        properties = f"simd_count {number and 1216}\ndrm_render_minor {127 + number}\n"
        write(nodes / str(number), {"properties": properties, "mem_banks/0/properties": f"size_in_bytes {GIB}\n"})
    write(tmp_path, {f"dev/dri/renderD{minor}": "" for minor in (128, 129, 130)})
    write(tmp_path / "sys/class/drm/renderD128/device", {"vendor": "0x8086", "tile0/id": "", "tile1/id": ""})
    write(
        tmp_path / "sys/class/drm/renderD129/device",
        {"vendor": "0x8086", "drm/card1/gt/gt0/id": "", "drm/card1/gt/gt1/id": ""},
    )
    monkeypatch.setattr(gpu, "_torch_has", backend.__eq__)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    assert [one.total_bytes for one in gpu.job_gpus(tmp_path)] == [GIB if backend == "hip" else 0] * count


@pytest.mark.parametrize(
    ("rows", "is_direct"),
    [
        ({"NVMe": "Supported", "NVMeOF": "Unsupported"}, True),
        ({"NVMe": "Unsupported", "NVMeOF": "Supported", "NFS": "Supported"}, False),
        ({"NVMe P2PDMA": "Supported", "NVMe": "Unsupported"}, True),
        ({"NVMe P2PDMA": "Unsupported", "NVMe": "Unsupported"}, False),
        ({"NVMe": "c2c, nvfs, compat"}, True),
        ({"NVMe": "compat", "NVMeOF": "p2pdma, compat"}, False),
        ({"NVMe": "Supported", "properties.force_compat_mode": "true"}, False),
        ({}, None),
    ],
)
def test_gdscheck_outweighs_a_loaded_nvidia_fs(monkeypatch, tmp_path, rows, is_direct):
    printed = "\n".join(f" {name:<18} : {value}" for name, value in rows.items())
    monkeypatch.setenv("PATH", with_gdscheck(tmp_path, printed, status=0 if is_direct else 255))
    (tmp_path / "proc/driver/nvidia-fs").mkdir(parents=True)
    assert kernel_path(tmp_path).is_direct is is_direct
    assert (gds_findings(has_gpu=True, needed=True)[-1].severity == "ok") == bool(is_direct)
