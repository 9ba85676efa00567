import importlib.util
import warnings
from contextlib import contextmanager

import pytest

from pairing.hardware.gpus import gpu_kind, gpu_module

GPU, NUM_GPUS = gpu_kind(), gpu_module().device_count()
needs_xla = pytest.mark.skipif(not importlib.util.find_spec("torch_xla"), reason="run scripts/test --xla")
needs_gpu = pytest.mark.skipif(not NUM_GPUS, reason="no GPU, and the stand-in is not loaded")
needs_standin = pytest.mark.skipif(GPU != "standin", reason="the stand-in is not loaded")


@contextmanager
def synchronizations():
    """Gives a function that counts how often any thread has waited for a GPU so far, as torch itself reports it."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        gpu_module().set_sync_debug_mode("warn")
        try:
            yield lambda: sum("called a synchronizing" in str(each.message) for each in caught)
        finally:
            gpu_module().set_sync_debug_mode("default")
