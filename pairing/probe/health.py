"""A device's health counters, where they can be read."""

from contextlib import suppress
from pathlib import Path

import psutil

from pairing.probe.machine import DeviceIdentity


def read_health(device: DeviceIdentity) -> dict[str, float]:
    return _gpu(device.id) if device.kind == "cuda" else _cpu()


def _gpu(uuid: str) -> dict[str, float]:
    import pynvml as nvml

    def ecc(kind: int) -> float:
        return float(nvml.nvmlDeviceGetTotalEccErrors(handle, kind, nvml.NVML_AGGREGATE_ECC))

    readers = {
        "ecc_corrected": lambda: ecc(nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED),
        "ecc_uncorrected": lambda: ecc(nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED),
        "temperature_celsius": lambda: nvml.nvmlDeviceGetTemperature(handle, nvml.NVML_TEMPERATURE_GPU),
        "power_watts": lambda: nvml.nvmlDeviceGetPowerUsage(handle) / 1000,
    }
    counters = {}
    for name, read in readers.items():
        with suppress(nvml.NVMLError):
            handle = nvml.nvmlDeviceGetHandleByUUID(uuid)
            counters[name] = read()
    return counters


def _cpu() -> dict[str, float]:
    counters: dict[str, float] = {}
    with suppress(OSError, AttributeError):  # psutil has no sensors on macOS.
        for name, pattern in (("ecc_corrected", "ce_count"), ("ecc_uncorrected", "ue_count")):
            if files := list(Path("/sys/devices/system/edac/mc").glob(f"mc*/{pattern}")):
                counters[name] = sum(int(file.read_text()) for file in files)
        sensors = psutil.sensors_temperatures()
        if readings := [sensor.current for chip in ("coretemp", "k10temp") for sensor in sensors.get(chip, [])]:
            counters["temperature_celsius"] = max(readings)
    return counters
