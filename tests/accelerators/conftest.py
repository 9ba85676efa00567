"""XLA's tests run on PJRT's CPU device, with `scripts/test --xla`. The rest run on a GPU or on the stand-in."""

import json

import pytest

from pairing.builtin.architecture import PRESETS


@pytest.fixture(autouse=True, scope="module")
def no_cloud_lookups():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PJRT_DEVICE", "CPU"), patch.setenv("TPU_SKIP_MDS_QUERY", "1")
        yield


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """One layer, as each graph takes long to compile."""
    folder = tmp_path_factory.mktemp("model")
    config = PRESETS["tiny"].to_config() | {"num_hidden_layers": 1, "num_key_value_heads": 2}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)
