import importlib.util

import pytest

from pairing.hardware.inventory import gpus

NUM_GPUS = len(gpus()[0])
needs_xla = pytest.mark.skipif(not importlib.util.find_spec("torch_xla"), reason="run scripts/test --xla")
needs_cuda = pytest.mark.skipif(not NUM_GPUS, reason="no GPU")
