"""Llama 3, Qwen2 and Qwen3, against transformers."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

from pairing.builtin.architecture import PRESETS, from_config
from pairing.config.job import Job
from pairing.errors import UsageError
from tests.support.commands import pairing
from tests.support.memory import run_job
from tests.support.programs import ROOT, hub_model
from tests.support.training import logits_and_gradients, on_ranks, trainer_for

SHAPE = {"vocab_size": 259, "hidden_size": 48, "intermediate_size": 100, "num_hidden_layers": 2}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
# Of the eight frequencies, some are kept, some are slowed, and some lie between.
SCALING = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
FAMILIES = {
    "llama": {"rope_scaling": {"rope_type": "llama3"} | SCALING, "rope_theta": 500.0},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {},
}


@pytest.fixture(scope="module", params=FAMILIES)
def folder(request, tmp_path_factory):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(request.param, **SHAPE, **FAMILIES[request.param]))
    for parameter in model.parameters():  # A bias of 0 or a norm of 1 would hide its misuse.
        parameter.data += torch.randn_like(parameter) / 8
    model.save_pretrained(path := tmp_path_factory.mktemp(request.param))
    return str(path)


@pytest.mark.parametrize("tp", [1, 2])
def test_logits_and_gradients_agree_with_transformers(folder, tp):
    job = Job(model=folder, tp=tp, seq_len=48, batch_size=2)
    ranks, inputs = on_ranks(logits_and_gradients, job), trainer_for(job).inputs
    theirs, tokens = AutoModelForCausalLM.from_pretrained(folder), inputs.dataset.draw(0, 1, 2)
    logits = theirs(tokens[:-1].t()).logits.transpose(0, 1)
    F.cross_entropy(logits.flatten(0, 1), tokens[1:].flatten()).backward()

    torch.testing.assert_close(torch.cat([each for each, _ in ranks], -1), logits)
    names = {weight.hugging_face_name: name for name, weight in inputs.architecture.weights().items()}
    for _, gradients in ranks:
        expected = {names[name]: parameter.grad for name, parameter in theirs.named_parameters()}
        torch.testing.assert_close(gradients, expected)


def test_a_pair_places_a_fault_and_saves_a_model_that_transformers_loads(folder, tmp_path):
    run = run_job(
        tmp_path / "run", "site=layers.1.attention,step=2,rank=1", model=folder, tp=2, steps=2, save_models=tmp_path
    )
    assert (run.code, run.first, len(run.digests)) == (11, (2, 1, "forward", "layers.1.attention"), 1)
    saved, report = AutoModelForCausalLM.from_pretrained(tmp_path / "suspect", output_loading_info=True)
    assert not any(report.values()) and type(saved) is type(AutoModelForCausalLM.from_pretrained(folder))


@pytest.mark.skipif(transformers.__version__ < "5", reason="it has no rope_parameters yet")
def test_rope_scaling_takes_the_place_of_all_of_rope_parameters_as_in_transformers():
    both = {
        "rope_scaling": {"rope_type": "llama3"} | SCALING,
        "rope_parameters": {"rope_type": "default", "rope_theta": 7.0},
    }
    ours, theirs = from_config(SHAPE | both, ""), AutoConfig.for_model("llama", **SHAPE | both).rope_parameters
    assert (ours.rope_theta, ours.rope_scaling[0]) == (theirs["rope_theta"], theirs["factor"])


def test_configs_are_read_as_transformers_4_wrote_them():
    llama = from_config(SHAPE | {"rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3"} | SCALING}, "")
    assert (llama.rope_theta, llama.rope_scaling) == (5e5, (8, 1, 4, 64))
    assert from_config(
        SHAPE | {"model_type": "qwen2", "sliding_window": 32768, "use_sliding_window": False}, ""
    ).qkv_bias


@pytest.mark.parametrize(
    "other",
    [{"model_type": "gemma3"}, {"rope_scaling": {"type": "yarn"}}, {"model_type": "qwen2", "use_sliding_window": True}],
)
def test_any_other_model_is_sent_to_the_example(other):
    with pytest.raises(UsageError, match=r"not implemented.*examples/any_model\.py"):
        from_config(SHAPE | other, "")


def test_a_released_architecture_keeps_its_digest_and_each_new_feature_changes_it():
    assert PRESETS["tiny"].digest() == "3217162b939abf99"
    configs = [SHAPE, *(SHAPE | {"model_type": name} | more for name, more in FAMILIES.items())]
    assert len({from_config(each | {"tie_word_embeddings": False}, "").digest() for each in configs}) == 4


@pytest.mark.slow
def test_the_example_pairs_a_model_that_the_built_in_job_lacks(tmp_path):
    Path(tmp_path, "config.json").write_text(json.dumps(SHAPE | {"model_type": "gemma2"}))
    script = ROOT / "examples/any_model.py", tmp_path, "--random-weights", "--seq-len", 8
    run = pairing("run", "--steps", 2, "--", "python", *script, out=tmp_path / "run")
    assert (run.code, run.result["steps"]) == (0, 2)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_pretrained_qwen_trains_in_a_pair(tmp_path):
    run = run_job(tmp_path, model=hub_model("Qwen/Qwen2.5-0.5B"), steps=1, batch_size=1, mode="drift")
    assert run.code == 0
