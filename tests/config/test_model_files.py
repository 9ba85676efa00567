import json

import pytest
from huggingface_hub import constants

from pairing.builtin.architecture import PRESETS
from pairing.builtin.inputs import load_inputs
from pairing.builtin.model_files import load_architecture, weight_files
from pairing.config.job import Job
from pairing.errors import UsageError

CONFIG, COMMIT = PRESETS["tiny"].to_config(), "a" * 40


@pytest.mark.parametrize("name", ["num_hidden_layers", "hidden_size", "intermediate_size", "vocab_size", "head_dim"])
def test_a_size_past_the_limit_is_refused(tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {name: 100_000_000}))
    with pytest.raises(UsageError, match=f"{name} in config.json is over the limit"):
        load_architecture(str(tmp_path))


@pytest.fixture
def offline_cache(tmp_path, monkeypatch):
    """Returns a way to put a file into the hub's cache of the model `some/model`."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))

    def put(name, content=""):
        (path := tmp_path / "models--some--model" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)

    put("refs/main", COMMIT)
    put(f"snapshots/{COMMIT}/config.json", json.dumps(CONFIG))
    return put


def test_offline_a_model_reads_bytes_only_if_it_is_known_to_have_no_tokenizer(offline_cache):
    job = Job(model="some/model", init="random")
    with pytest.raises(UsageError, match=r"tokenizer\.json is not in the cache"):
        load_inputs(job)
    for name in ("tokenizer.json", "tokenizer.model"):
        offline_cache(f".no_exist/{COMMIT}/{name}")
    assert load_inputs(job).identity["data"] == load_inputs(Job()).identity["data"]


def test_offline_a_model_in_several_files_is_found(offline_cache):
    offline_cache(
        f"snapshots/{COMMIT}/model.safetensors.index.json", json.dumps({"weight_map": {"a": "1.safetensors"}})
    )
    offline_cache(f"snapshots/{COMMIT}/1.safetensors")
    assert [path.name for path in weight_files("some/model")] == ["1.safetensors"]
