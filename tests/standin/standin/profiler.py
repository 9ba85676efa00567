"""In place of `torch.profiler.profile`. As with CUDA, copies and memsets are among a device's events."""

from contextlib import contextmanager
from types import SimpleNamespace

from torch.autograd import DeviceType

_open = []


def note(name):
    for events in _open:
        events.append(SimpleNamespace(name="standinLaunch", device_type=DeviceType.CPU))
        events.append(SimpleNamespace(name=name, device_type=DeviceType.PrivateUse1))


@contextmanager
def profile(activities):
    _open.append(events := [])
    try:
        yield SimpleNamespace(events=lambda: events)
    finally:
        _open.pop()
