"""A device's health counters, where they can be read."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from pairing.hardware.inventory import Device


def read_health(device: Device) -> dict[str, float]:
    return _gpu(device.id) if device.kind == "cuda" else _cpu()


def _gpu(uuid: str) -> dict[str, float]:
    import pynvml as nvml

    def ecc(kind: int) -> Callable[[object], float]:
        return lambda gpu: nvml.nvmlDeviceGetTotalEccErrors(gpu, kind, nvml.NVML_AGGREGATE_ECC)

    readers: dict[str, Callable[[object], float]] = {
        "ecc_corrected": ecc(nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED),
        "ecc_uncorrected": ecc(nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED),
        "temperature_celsius": lambda gpu: nvml.nvmlDeviceGetTemperature(gpu, nvml.NVML_TEMPERATURE_GPU),
        "power_watts": lambda gpu: nvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
    }
    counters = {}
    for name, read in readers.items():
        with suppress(nvml.NVMLError):
            counters[name] = read(nvml.nvmlDeviceGetHandleByUUID(uuid))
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
