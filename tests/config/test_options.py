from typing import get_type_hints

import pytest

from pairing.builtin.architecture import PRESETS, from_config
from pairing.builtin.job_workload import BuiltIn, accept_before_workers_join
from pairing.cli.flags import JobFlags
from pairing.compare.trace import open_trace
from pairing.config.comparison import Comparison, OptionGroup
from pairing.config.job import Job
from pairing.config.options import parse_duration
from pairing.config.presets import for_trace, with_config
from pairing.errors import UsageError
from pairing.hardware.inventory import Capacity
from pairing.script.script_workload import Script
from pairing.store.kinds import RunKind
from tests.support.programs import ROOT


@pytest.mark.parametrize(("text", "seconds"), [("90", 90), ("8H", 28800), ("1h 30m", 5400), ("0.5s", 0.5)])
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "0", "-5s", "soon", "5 weeks", "9" * 200 + "x"])
def test_what_is_no_duration_is_refused(text):
    with pytest.raises(UsageError, match="90s, 15m or 8h"):
        parse_duration(text)


def test_flags_override_the_config_file_even_at_their_default(tmp_path):
    config = tmp_path / "job.toml"
    config.write_text('\ufeff[job]\r\nSeq-Len = 32\r\ntp = 2\r\ninject = "site=head"\r\n')
    assert with_config({"tp": 1}, config) == Job(tp=1, seq_len=32, inject=["site=head"])


def test_a_soak_can_be_recorded_and_can_pair_a_script():
    assert for_trace(with_config({"preset": "soak", "steps": 9}, None)).duration is None
    soak = Script.accept(with_config({"preset": "soak"}, None), RunKind.PAIR)
    assert soak == Comparison(preset="soak", mode="param-sync", duration="1h")


@pytest.mark.parametrize(("text", "said"), [("tpp = 2", "tpp is not an option"), ("tp = ", "TOML"), ("tp = 0", "tp 0")])
def test_a_bad_config_file_is_explained(tmp_path, text, said):
    (tmp_path / "job.toml").write_text(text)
    with pytest.raises(UsageError, match=said):
        with_config({}, tmp_path / "job.toml")


@pytest.mark.parametrize(
    ("feature", "name"),
    [
        ({"model_type": "gpt2"}, "model_type"),
        ({"model_type": "mistral"}, "sliding_window"),
        ({"attention_bias": True}, "attention_bias"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "rope_type = 'yarn'"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "a number for factor"),
        ({"rope_parameters": "x"}, "rope_parameters"),
        ({"rms_norm_eps": "abc"}, "rms_norm_eps"),
        ({"hidden_size": "wide"}, "hidden_size"),
    ],
)
def test_a_config_feature_that_is_not_implemented_is_refused_by_name(feature, name):
    assert from_config(PRESETS["tiny"].to_config(), "model") == PRESETS["tiny"]
    with pytest.raises(UsageError, match=name):
        from_config(PRESETS["tiny"].to_config() | feature, "model")


def test_every_option_belongs_to_one_group_and_the_handshake_keeps_its_released_names():
    groups = OptionGroup.__subclasses__()
    assert sorted(name for group in groups for name in group.model_fields) == sorted(Job.model_fields)
    assert set(get_type_hints(JobFlags).values()) == set(groups)
    (stream,) = open_trace(ROOT / "tests/stored/format-1/job.trace").streams.values()
    assert Job().identity().keys() == {name for name in stream.header["identity"] if name.startswith("--")}


def test_an_option_that_is_added_to_no_group_is_part_of_the_handshake():
    class Later(Job):
        dropout: float = 0.5

    assert Later().identity().items() - Job().identity().items() == {("--dropout", "0.5")}


def test_an_option_of_the_built_in_job_at_its_default_leaves_room_for_a_script():
    flags = {"preset": "soak", "tp": 1, "allow": ["files-differ"]}
    asked = accept_before_workers_join(with_config(flags, None), RunKind.PAIR)
    assert Script.fit(asked, RunKind.PAIR, [Capacity(2)]).allow == ("files-differ",)
    with pytest.raises(UsageError, match="--allow is for findings about a command"):
        BuiltIn.fit(asked, RunKind.PAIR, [Capacity(2)])
