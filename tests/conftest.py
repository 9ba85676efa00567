import gc
import os
from pathlib import Path

import torch
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)
gc.set_threshold(50_000)

STARTUP = Path(__file__).parent / "support/startup"
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(STARTUP)]))
os.environ["GOMP_SPINCOUNT"] = "0"  # An idle thread would spin on a core that another test needs.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

pytest_plugins = ["pytester", "tests.support.fixtures"]


def pytest_collection_modifyitems(items):
    """What needs many launches runs only with `scripts/test --all`."""
    for item in items:
        if item.path.parent.name == "e2e" and not item.get_closest_marker("smoke"):
            item.add_marker("slow")
