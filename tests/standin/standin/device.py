"""`torch.standin`: the part of `torch.cuda`'s interface that Pairing and its tests use."""

import os
import struct
from contextlib import contextmanager
from types import SimpleNamespace

import torch

from standin.runtime import runtime
from standin.streams import Event, Stream, current_stream, index_of, settings, synchronize  # noqa: F401

current_device = runtime.get_device


def visible_devices():
    return os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(runtime.num_devices())))).split(",")


def device_count():
    return len(visible_devices())


class Generator:
    """Like a GPU's, its state is a seed and an offset."""

    seed, offset, _cdata = int.from_bytes(os.urandom(4)), 0, None

    def initial_seed(self):
        return self.seed

    def get_offset(self):
        return self.offset


default_generators = tuple(Generator() for _ in range(device_count()))


def manual_seed_all(seed):
    for generator in default_generators:
        generator.seed, generator.offset = seed, 0


def get_rng_state(device=None):
    generator = default_generators[index_of(device)]
    return torch.tensor(list(struct.pack("QQ", generator.seed, generator.offset)), dtype=torch.uint8, device="cpu")


def set_rng_state(state, device=None):
    generator = default_generators[index_of(device)]
    generator.seed, generator.offset = struct.unpack("QQ", bytes(state.tolist()))


def get_rng_state_all():
    return list(map(get_rng_state, range(device_count())))


def set_rng_state_all(states):
    for index, state in enumerate(states):
        set_rng_state(state, index)


def is_available():
    return True


init = is_initialized = is_available


def _is_in_bad_fork():
    return False


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def set_device(device):
    runtime.set_device(index_of(device))


@contextmanager
def device(wanted):
    before = current_device()
    set_device(wanted)
    try:
        yield
    finally:
        set_device(before)


@contextmanager
def stream(wanted):
    """As with CUDA, going back to the thread's earlier device opens a context on it."""
    before = current_stream(wanted.device)
    with device(wanted.device):
        runtime.set_stream(wanted.device.index, wanted.number)
        try:
            yield
        finally:
            runtime.set_stream(wanted.device.index, before.number)


def has_context(index):
    return bool(runtime.get_contexts() >> index & 1)


def get_device_name(_device=None):
    return "Stand-in"


def get_device_properties(device=None):
    """STANDIN_HOST gives each side of a pair devices of its own, and STANDIN_MIB their sizes."""
    uuid = f"{os.environ.get('STANDIN_HOST', 'standin')}-{visible_devices()[index_of(device)]}"
    mib = os.environ.get("STANDIN_MIB", "64,64,64,64").split(",")[int(visible_devices()[index_of(device)])]
    return SimpleNamespace(name=get_device_name(), uuid=uuid, total_memory=int(mib) << 20)


def mem_get_info(device=None):
    return (total := get_device_properties(device).total_memory) - (runtime.allocated_kib() << 10), total


def memory_reserved(_device=None):
    return runtime.allocated_kib() << 10


max_memory_allocated = memory_reserved


def empty_cache():
    pass


def set_sync_debug_mode(mode):
    settings["warns"] = mode == "warn"


def is_current_stream_capturing():
    return bool(settings["graph"])


class STANDINGraph:
    def capture_begin(self):
        self.kernels, settings["graph"] = [], self

    def capture_end(self):
        settings["graph"] = None

    def replay(self):
        for kernel in self.kernels:
            kernel()


@contextmanager
def graph(captured):
    synchronize()
    captured.capture_begin()
    try:
        yield
    finally:
        captured.capture_end()
