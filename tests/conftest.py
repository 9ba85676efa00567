import torch
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)

pytest_plugins = ["pytester", "tests.support.fixtures"]


def pytest_collection_modifyitems(items):
    """What needs many launches runs only with `scripts/test --all`."""
    for item in items:
        if item.path.parent.name == "e2e" and not item.get_closest_marker("smoke"):
            item.add_marker("slow")
