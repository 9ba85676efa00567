import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pairing.check.pins import fewest_that_suffice
from pairing.script.launch.instruments import Pin
from tests.support.programs import ROOT, SCRIPTS


@given(st.permutations(list(Pin)), st.sets(st.sampled_from(list(Pin)), min_size=1, max_size=3))
def test_the_search_finds_just_the_causes_that_are_there(candidates, causes):
    assert set(fewest_that_suffice(candidates, lambda pins: causes <= set(pins))) == causes


def test_nothing_is_confirmed_when_no_pin_helps():
    assert fewest_that_suffice(list(Pin), lambda pins: False) == []


FLAWED = (sys.executable, SCRIPTS / "flawed.py")


@pytest.mark.parametrize(
    ("flaws", "options", "kinds", "line"),
    [
        ("python numpy", (), {"unseeded-python", "unseeded-numpy"}, None),
        ("hash", (), {"hash-order"}, "set(map"),
        ("data", (), {"data"}, "default_rng"),
        ("memory", (), {"uninitialized-memory"}, "torch.empty"),
        ("threads", ("--vary", "OMP_NUM_THREADS=1,2"), {"threads"}, ".sum()"),
        ("operator", (), {"nondeterministic-op"}, "getpid"),
        ("attention", (), {"nondeterministic-op"}, None),
        ("autotuning", (), {"nondeterministic-op"}, None),
        ("operator refused", (), {"nondeterministic-op"}, None),
        ("leftover", (), {"leftover-state"}, None),
        ("clock", (), {"unknown"}, "time.time"),
    ],
)
def test_each_cause_is_named_and_confirmed_by_a_rerun(command_here, flaws, options, kinds, line):
    run = command_here("check", *options, "--", *FLAWED, *flaws.split())
    found = {(cause["kind"], cause["confirmed"]) for cause in run.result["causes"]}
    assert (run.code, found) == (10, {(kind, kind != "unknown") for kind in kinds})
    if line:
        file, _, number = run.result["first_divergence"]["source"].rpartition(":")
        assert line in Path(file).read_text().splitlines()[int(number) - 1]


def test_one_cause_after_another_reaches_junit_and_github(command_here, tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true"), monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")
    command = ("--", sys.executable, ROOT / "examples/two_mistakes.py")
    run = command_here("check", "--junit", "junit.xml", *command)
    assert [cause["kind"] for cause in run.result["causes"]] == ["unseeded-torch", "unseeded-python"]
    assert run.result["cause"]["confirmed"] and run.first == (0, 0, "init", "0.weight")
    assert "two_mistakes.py,line=8::" in run.stdout and "unseeded-python" in (tmp_path / "summary.md").read_text()
    assert ElementTree.parse(tmp_path / "junit.xml").find(".//failure").get("type") == "diverged"
    assert "launched up to" in run.stderr and "WANDB_MODE=disabled" in run.stderr


@pytest.mark.parametrize(
    ("slip", "first"), [("0 forward", (2, 0, "forward", "5")), ("1 backward", (2, 1, "backward", "0"))]
)
def test_a_pipeline_blames_the_stage_that_erred(command_here, slip, first):
    run = command_here("check", "--no-diagnose", "--", sys.executable, SCRIPTS / "two_stages.py", *slip.split())
    assert (run.code, run.first) == (10, first)
