from types import SimpleNamespace

import pynvml
import pytest
import torch

from pairing.job.errors import UsageError
from pairing.job.inventory import DeviceIdentity
from pairing.job.options import Job
from pairing.probe.machine import describe
from pairing.workload.devices import choose_device_kind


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
    machine = describe(torch.device("cuda", 5))
    assert machine.device == DeviceIdentity("cuda", "GPU-8f6e", "H100", "1654", "0000:17:00.0")
    assert machine.environment["driver"] == "580.1" and machine.host_devices[-1].id == "GPU 1 (unreadable)"


def test_auto_never_falls_back_to_the_cpu_on_a_host_with_gpus(two_gpus, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(UsageError, match="none of this host's 2 GPUs"):
        choose_device_kind(Job(), 1)
