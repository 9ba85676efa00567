import json
from xml.etree import ElementTree

import pytest
import torch

from tests.support.commands import QUICK, inject, pairing

JOB = (*QUICK, "--steps", "4")


def test_the_selftest_places_and_blames_each_planted_fault(tmp_path):
    run = pairing("selftest", "--json", "--device", "cpu", "--junit", tmp_path / "junit.xml", out=tmp_path / "runs")
    trials = {trial["name"]: trial["found"] for trial in json.loads(run.stdout)["trials"]}
    assert run.code == 0 and trials["healthy"] == "match"
    assert [case.get("name") for case in ElementTree.parse(tmp_path / "junit.xml").iter("testcase")] == list(trials)
    assert trials["bad-reference"].endswith("blames the reference's rank 1") and "blames" not in trials["repeatable"]


@pytest.mark.parametrize("mode", ["param-sync", "drift"])
def test_a_faulty_reference_is_stopped_before_its_update(tmp_path, mode):
    run = pairing("run", *JOB, "--mode", mode, *inject("site=head,step=2,role=reference,bit=30"), out=tmp_path)
    assert (run.code, run.result["culprit"]["role"], run.result["steps"]) == (11, "reference", 1)
    assert "does not accuse the suspect" in run.result["reason"] and len(run.digests) == 1


@pytest.mark.parametrize("mode", ["lockstep", "param-sync", "drift"])
def test_a_persistent_fault_on_the_reference_never_accuses_the_suspect(tmp_path, mode):
    faults = inject(*(f"site=layers.{n}.mlp,rank={n},role=reference,persistent=true,bit=21" for n in (0, 1)))
    run = pairing("run", *JOB, "--tp", "2", "--mode", mode, "--max-replays", "2", *faults, out=tmp_path)
    assert (run.code, run.result["culprit"]) == (10, None) and "both repeat" in run.result["reason"]
    assert len(run.events("replayed")) == (2 if mode == "drift" else 4)


def test_nobody_is_accused_when_neither_side_repeats_and_fail_fast_stops_there(tmp_path):
    faults = inject(*(f"site=head,step=2..4,probability=1,role={role}" for role in ("reference", "suspect")))
    run = pairing("run", *JOB, "--fail-fast", *faults, out=tmp_path)
    assert (run.code, run.result["steps"]) == (10, 1) and "not deterministic" in run.result["reason"]


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() == "DEFAULT", reason="this CPU has no other capability")
def test_another_cpu_capability_is_not_comparable(cluster):
    cluster.worker("suspect", env={"ATEN_CPU_CAPABILITY": "default"}), cluster.worker("reference")
    cluster.coordinator(*QUICK, "--steps", "2")
    run = cluster.finish()
    assert run.code == cluster.finish("suspect").code == 12 and "ATEN_CPU_CAPABILITY" in run.result["reason"]


def test_environments_that_differ_in_nothing_that_matters_match_in_any_start_order(cluster):
    cluster.worker("suspect", env={"NCCL_ALGO": "Tree"}), cluster.coordinator(*JOB), cluster.worker("reference")
    assert [cluster.finish(name).code for name in ("coordinator", "reference", "suspect")] == [0, 0, 0]


def test_other_data_and_other_weights_are_named(cluster, tmp_path, llama_folder):
    (tmp_path / "other.txt").write_text("other words " * 20)
    cluster.coordinator(*JOB, "--model", llama_folder[True]), cluster.worker("reference")
    cluster.worker("suspect", "--data", tmp_path / "other.txt", "--model", llama_folder[False])
    run = cluster.finish()
    assert run.code == 12 and run.stdout.splitlines()[0].endswith("the same architecture, data, weights")
