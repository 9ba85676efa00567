import os
import subprocess
import sys
from types import SimpleNamespace

import pynvml
import pytest
import torch

from pairing.builtin.devices import choose_device_kind
from pairing.builtin.sizing import sized
from pairing.config.job import Job
from pairing.errors import UsageError
from pairing.hardware.environment import describe_machine
from pairing.hardware.inventory import Capacity, Device, signs_of_accelerators
from pairing.hardware.topology import order_of_sums
from tests.support.programs import program


@pytest.fixture
def two_gpus(monkeypatch):
    """NVML on a host whose second GPU has fallen off the bus."""

    def handle(index):
        if index:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
        return index

    answers = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlSystemGetDriverVersion": lambda: "580.1",
        "nvmlDeviceGetHandleByIndex": handle,
        "nvmlDeviceGetUUID": lambda _: "GPU-8f6e",
        "nvmlDeviceGetName": lambda _: "H100",
        "nvmlDeviceGetSerial": lambda _: "1654",
        "nvmlDeviceGetPciInfo": lambda _: SimpleNamespace(busId="0000:17:00.0"),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, answer)


def test_a_gpu_is_identified_by_uuid_whatever_its_index(two_gpus, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="8f6e", name="H100"))
    machine = describe_machine(torch.device("cuda", 5))
    assert machine.device == Device("cuda", "GPU-8f6e", "H100", "1654", "0000:17:00.0")
    assert machine.environment["driver"] == "580.1" and machine.host_devices[-1].id == "GPU 1 (unreadable)"


def test_auto_never_falls_back_to_the_cpu_on_a_host_with_gpus(two_gpus, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(UsageError, match="none of this host's 2 GPUs"):
        choose_device_kind(Job(), 1)


def test_a_driver_that_is_too_old_is_named(two_gpus, monkeypatch):
    def refuse():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040). Please update")

    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "init", refuse)
    monkeypatch.setattr(pynvml, "nvmlSystemGetDriverVersion", lambda: "550.54")
    with pytest.raises(UsageError, match=r"needs NVIDIA driver 580 or later, and this host has 550\.54"):
        choose_device_kind(Job(), 1)


@pytest.mark.parametrize("device", ["auto", "xla"])
def test_a_host_whose_accelerators_cannot_be_counted_gets_no_rank_for_each_core(device):
    host = Capacity(cores=128, uncounted="/dev/neuron0")
    with pytest.raises(UsageError, match="shows /dev/neuron0"):
        sized(Job(device=device, dp=0), [host])
    assert (sized(Job(device=device, dp=2), [host]).dp, sized(Job(device="cpu", dp=0), [host]).dp) == (2, 128)


_TPU = {"vendor": "0x1ae0", "class": "0xff0000", "device": "0x0063"}


@pytest.mark.parametrize(
    ("files", "sign"),
    [
        ({"dev/nvidia0": ""}, "/dev/nvidia0"),
        ({"dev/neuron3": ""}, "/dev/neuron3"),
        (
            {"sys/bus/pci/devices/17/vendor": "0x10de\n", "sys/bus/pci/devices/17/class": "0x030200\n"},
            "the PCI device 17",
        ),
        ({f"sys/bus/pci/devices/4/{name}": value for name, value in _TPU.items()}, "the PCI device 4"),
        ({f"sys/bus/pci/devices/4/{name}": value for name, value in (_TPU | {"device": "0x0042"}).items()}, None),
        ({"sys/bus/pci/devices/17/vendor": "0x1a03\n", "sys/bus/pci/devices/17/class": "0x030000\n"}, None),
    ],
)
def test_accelerators_are_noticed_without_their_driver(tmp_path, monkeypatch, files, sign):
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert signs_of_accelerators(tmp_path) == ([sign] if sign else [])


def test_auto_never_falls_back_to_the_cpu_where_nvml_fails(monkeypatch):
    def fail():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)

    monkeypatch.setattr(pynvml, "nvmlInit", fail)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(UsageError, match="pass --device cpu"):
        choose_device_kind(Job(), 1)
    assert choose_device_kind(Job(device="cpu"), 1) == "cpu"


@pytest.mark.skipif(bool(torch.version.cuda), reason="a CUDA build loads the real libraries")
def test_the_loaded_cublas_and_nccl_give_their_own_versions(tmp_path):
    """Two stand-ins with the real libraries' names and calls, in a process of their own."""
    source = """int cublasGetProperty(int part, int *value) { *value = (int[]){13, 1, 4}[part]; return 0; }
    int ncclGetVersion(int *version) { *version = 22809; return 0; }"""
    for name in ("libcublas.so.13", "libnccl.so.2"):
        line = [program("gcc"), "-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", tmp_path / name, "-xc", "-"]
        subprocess.run(line, input=source, text=True, check=True)
    code = """import ctypes, glob, torch
from pairing.hardware.environment import cuda_libraries
torch.version.cuda = "13.0"
list(map(ctypes.CDLL, glob.glob("./lib*")))
print(cuda_libraries())"""
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert printed.strip() == str({"cuBLAS": "13.1.4", "NCCL": "2.28.9"})


def test_a_ranks_links_follow_the_order_in_which_the_job_sees_the_gpus(two_gpus, monkeypatch):
    """GPUs a and b share four NVLinks and a switch. c hangs on the other socket."""
    answers = {
        "nvmlDeviceGetHandleByUUID": lambda uuid: uuid[-1],
        "nvmlDeviceGetP2PStatus": lambda *asked: pynvml.NVML_P2P_STATUS_NOT_SUPPORTED * ("c" in asked),
        "nvmlDeviceGetTopologyCommonAncestor": lambda *_: pynvml.NVML_TOPOLOGY_SYSTEM,
        "nvmlDeviceGetNvLinkState": lambda _, link: int(link < 4),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, answer)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)

    def links(order, num_ranks=3):
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda gpu: SimpleNamespace(uuid=order[gpu.index]))
        return order_of_sums(torch.device("cuda", 0), num_ranks).get("GPU links")

    assert [links("abc"), links("acb"), links("bac"), links("abc", 2)] == ["X NV4 SYS", "X SYS NV4", "X NV4 SYS", None]


def test_nccls_settings_come_from_its_file_too_and_leave_out_what_names_a_host(tmp_path, monkeypatch):
    (tmp_path / "nccl.conf").write_text("# NCCL_ALGO=Ring\nNCCL_ALGO=Tree\nNCCL_P2P_DISABLE=0\n")
    variables = {"CONF_FILE": tmp_path / "nccl.conf", "P2P_DISABLE": 1, "SOCKET_IFNAME": "eth3", "DEBUG": "INFO"}
    monkeypatch.setattr(os, "environ", {f"NCCL_{name}": str(value) for name, value in variables.items()})
    assert order_of_sums(torch.device("cuda", 0), 3) == {"NCCL settings": "NCCL_ALGO=Tree NCCL_P2P_DISABLE=1"}
