"""`Guarded` on real ranks, with faults planted underneath torch, and what its run folder shows."""

import json
import math
import subprocess
import sys
from dataclasses import replace
from urllib.request import urlopen

import pytest
import torch

from pairing.guarded import Guarded
from tests.support.commands import free_address, pairing, wait_until
from tests.support.guarded import ADDMM, MM, UPDATE, Setup, answers, on_ranks
from tests.support.kernels import Defect

FAULTS = {
    "forward": Setup(fault=(6, 1, ADDMM, "nan", 1)),
    "backward": Setup(fault=(6, 1, MM, "huge", 3), recomputes=True),
    "update": Setup(fault=(6, 1, UPDATE, "nan", 2)),
}
MORE_FAULTS = {
    "first-step": Setup(fault=(1, 1, MM, "nan", 3)),
    "float16": Setup(fault=(8, 1, MM, "nan", 3), float16=True, micro_batches=2),
    "compiled": Setup(fault=(6, 1, "aten.addmm.out", "nan", 1), compiled="inductor"),
    "checksum": Setup(fault=(6, 1, ADDMM, "sign", 0), options={"guards": ["abft", "qk-recompute", "residual-gain"]}),
}
POISONED = Setup(poison=(6, 1, 1, math.nan), micro_batches=2)


def assert_rank_1_is_named_and_the_fault_undone(found, setup):
    assert {each[1:] for each in answers(found, "fault_step", "rank")} == {("corruption", setup.fault[0], 1)}
    assert found["weights"] == found["healthy"]


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    setups = FAULTS | {"poisoned": POISONED}
    jobs = {f"{how}-{name}": replace(setups[name], parallel=how) for how in ("ddp", "fsdp") for name in setups}
    folder = tmp_path_factory.mktemp("guarded")
    return folder, on_ranks(folder, jobs | {"tp-forward": replace(FAULTS["forward"], parallel="tp")})


def test_on_two_ranks_a_one_off_fault_has_its_rank_and_a_poisoned_batch_accuses_nobody(two_ranks):
    folder, results = two_ranks
    for name, found in results.items():
        verdict = json.loads((folder / name / "result.json").read_text())["verdict"]
        if setup := FAULTS.get(name.partition("-")[2]):
            assert_rank_1_is_named_and_the_fault_undone(found, setup)
            assert verdict == "diverged"
        else:
            facts = answers(found, "rank", "batch_rank", "micro_batch", "not_finite")
            assert facts == {(6, "skipped", None, 1, 1, "the output of layers.0.norm")}
            assert (verdict, found["weights"]) == (None, found["healthy"])


@pytest.mark.extended
@pytest.mark.parametrize(("parallel", "num_ranks"), [("ddp", 2), ("fsdp", 2), ("tp", 2), ("ddp", 3), ("fsdp+tp", 4)])
def test_every_layout_with_every_kind_of_fault(tmp_path, parallel, num_ranks):
    setups = {name: replace(each, parallel=parallel) for name, each in (FAULTS | MORE_FAULTS).items()}
    if "tp" in parallel:  # torch's GradScaler takes no mix of DTensors and plain tensors.
        del setups["float16"]
    if num_ranks > 2:  # There a replay of DDP's first step adds in another order.
        del setups["first-step"], setups["compiled"]
    for name, found in on_ranks(tmp_path, setups, num_ranks).items():
        assert_rank_1_is_named_and_the_fault_undone(found, setups[name])


def on_rank_1(defect):
    return defect.environment() | {"DEFECTIVE_RANK": "1"}


def test_a_defect_that_comes_again_is_convicted_with_its_operator_and_a_reproducer(tmp_path):
    defect = Defect(MM, rate=0.02, error="nan")
    found = on_ranks(tmp_path, {"run": Setup("ddp", steps=40, until_an_alarm=True)}, env=on_rank_1(defect))["run"]
    assert {each[1:] for each in answers(found, "rank", "operator", "reproducer")} == {
        ("corruption", 1, MM, "reproducer")
    }
    status = pairing("status", tmp_path / "run")
    assert status.code == 11 and "rank 1" in status.stdout and MM in status.stdout
    (device,) = json.loads(pairing("history", tmp_path, "--json").stdout)["devices"]
    assert device["verdict"] == "faulty"
    line = [sys.executable, tmp_path / "run/reproducer/repro.py"]
    assert subprocess.run(line, env=defect.environment(), capture_output=True).returncode == 1


@pytest.mark.extended
def test_a_device_that_gives_the_same_nan_each_time_is_not_put_down_to_the_data(tmp_path):
    found = on_ranks(tmp_path, {"run": Setup("fsdp", steps=2)}, env=on_rank_1(Defect(ADDMM, error="nan")))["run"]
    assert answers(found, "operator", "batch_skipped") == {(step, "unresolved", ADDMM, True) for step in (1, 2)}
    assert pairing("status", tmp_path / "run").code == 10


def test_serve_follows_a_guarded_jobs_folder_with_the_page_and_the_metrics(cluster):
    def fetch(path):
        try:
            return urlopen(f"http://{address}/{path}").read().decode()
        except OSError:
            return ""

    model, address = torch.nn.Linear(4, 4), free_address()
    with Guarded(model, torch.optim.SGD(model.parameters()), out=cluster.out) as guarded:
        server = cluster.start("serve", "serve", cluster.out, "--http", address)
        guarded.step(lambda inputs: model(inputs).sum(), torch.ones(4))
        wait_until(lambda: 'pairing_steps_total{pair="run"} 1.0' in fetch("metrics"))
        assert json.loads(fetch("view"))["status"] == "guarding"
        guarded.step(lambda inputs: model(inputs).sum(), torch.full((4,), math.nan))
        wait_until(lambda: 'guard="loss-spike",outcome="skipped",pair="run"} 1.0' in fetch("metrics"))
    wait_until(lambda: json.loads(fetch("view"))["is_over"])
    assert "the batch was skipped" in fetch("view")
    server.terminate()
    assert cluster.finish("serve").code == 0


def test_a_wrapped_optimizer_goes_back_whole_and_replicas_that_differ_are_not_put_down_to_the_data(tmp_path):
    huge = Setup(parallel="ddp", fault=(6, 1, UPDATE, "huge", 2))
    jobs = {
        "poisoned": replace(POISONED, parallel="ddp", zero=True),
        "wrong": replace(huge, zero=True),
        "no snapshot": replace(huge, steps=7, options={"snapshot_every": 0}),
    }
    found = on_ranks(tmp_path, jobs)
    assert (
        answers(found["poisoned"]) == {(6, "skipped")} and found["poisoned"]["weights"] == found["poisoned"]["healthy"]
    )
    wrong = found["wrong"]  # Its rank has sent the wrong weight to all before any probe.
    assert wrong["weights"] == wrong["healthy"] and "singles out no rank" in wrong["alarms"][0]["detail"]
    detail = "the ranks' copies of layers.0.q_proj.weight differ, which no data can cause"
    assert answers(found["no snapshot"], "detail") == {(7, "unresolved", detail)}
