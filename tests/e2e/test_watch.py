"""`pairing watch` finds a device that errs inside a real job. Each fault is planted underneath torch."""

import json
import sys
import zipfile

import pytest

from tests.support.commands import pairing, steps_stored, wait_until
from tests.support.defective_pairs import (
    ATTENTION,
    BACKWARD,
    MM,
    OPTIMIZER,
    SILU,
    SMALL_JOB,
    SOFTMAX,
    run_reproducer,
    script,
)
from tests.support.kernels import Defect
from tests.support.programs import SCRIPTS
from tests.support.watching import FOR_EVER, LIFTED, job, start_two_nodes, watch_two_nodes

EAGER = ("--budget", "30%")


def watch(tmp_path, command, *flags, defect=None, **variables):
    variables |= {"PAIRING_STATE_DIR": str(tmp_path)} | (defect.environment() if defect else {})
    return pairing("watch", *flags, "--", *command, out=tmp_path / "run", env=variables, cwd=tmp_path)


def assert_reproduces(run, defect):
    folder = run.folder / run.result["reproducer"]
    assert [run_reproducer(folder, defect=each).returncode for each in (defect, None)] == [1, 0]


@pytest.mark.smoke
def test_a_lone_host_whose_kernel_varies_is_convicted_and_its_job_is_stopped(tmp_path):
    run = watch(tmp_path, job(FOR_EVER, "verbose"), *EAGER, "--json", defect=(defect := Defect(SILU, rate=0.1)))
    result, first = json.loads(run.stdout), run.result["first_divergence"]
    assert (run.code, result["verdict"], result["culprit"]["rank"]) == (11, "faulty", 0) and result == run.result
    assert (result["attribution"]["op"], result["attribution"]["evidence"]) == (SILU, ["repetition"])
    assert "watched.py:" in first["source"] and f"first showed in step {first['step']:,}" in result["reason"]
    assert "only sampled" in result["reason"] and "The job was stopped" in result["reason"]
    assert "\n1\n2\n" in run.stderr and "FAULTY" in (tmp_path / "faulty").read_text()
    assert_reproduces(run, defect)

    (device,) = json.loads(pairing("history", run.folder, "--json").stdout)["devices"]
    assert device["verdict"] == "faulty" and pairing("status", run.folder).code == 11
    assert pairing("report", run.folder, "--bundle", "--csv", "--ocp").code == 0
    assert "reproducer/repro.py" in zipfile.ZipFile(run.folder / "bundle.zip").namelist()


def test_a_lone_host_that_is_wrong_every_time_diverges_with_no_mark_and_no_stop(tmp_path):
    run = watch(tmp_path, job(50), defect=(defect := Defect(MM, tie="values")))
    assert (run.code, run.result["verdict"], run.result["culprit"]) == (10, "diverged", None)
    assert run.result["first_divergence"]["op"] == MM and run.result["steps"] == 50
    assert run.stdout.startswith("0 ") and not (tmp_path / "faulty").exists()
    assert_reproduces(run, defect)


@pytest.mark.parametrize(
    "defect",
    [
        Defect(BACKWARD, error="lowest"),
        pytest.param(Defect(ATTENTION, rate=0.1, tie="lane"), marks=pytest.mark.extended),
        pytest.param(Defect(OPTIMIZER, error="nan", tie="values"), marks=pytest.mark.extended),
    ],
    ids=lambda defect: defect.op,
)
def test_another_node_of_the_job_is_the_witness_and_only_the_culprit_is_marked(cluster, defect):
    command = sys.executable, SCRIPTS / "watched.py", FOR_EVER, "ddp"
    run, codes, marked = watch_two_nodes(cluster, EAGER, command, bad=defect.environment())
    assert (codes, marked) == ([11, 11], ["bad"]), run.stderr
    assert (run.result["culprit"]["host"], run.result["culprit"]["rank"]) == ("bad", 1)
    assert run.result["attribution"]["op"] == defect.op and not run.result["attribution"]["reference"]["wrong"]
    assert run.result["checks"]["replicas"]["runs"] > 0
    assert_reproduces(run, defect)


@pytest.mark.extended
def test_two_nodes_that_both_vary_accuse_neither(cluster):
    both, command = Defect(SILU, rate=0.3).environment(), (sys.executable, SCRIPTS / "watched.py", 200, "ddp")
    run, codes, marked = watch_two_nodes(cluster, EAGER, command, good=both, bad=both)
    assert (codes, marked, run.result["verdict"]) == ([10, 10], [], "diverged")


@pytest.mark.extended
def test_one_bad_core_is_named_with_another_as_the_witness(tmp_path):
    defect = Defect(OPTIMIZER, tie="core", core=1, error="lowest")
    run = watch(tmp_path, ("taskset", "-c", "1", *job(FOR_EVER)), *EAGER, defect=defect)
    assert (run.code, run.result["culprit"]["core"]) == (11, 1)


@pytest.mark.extended
def test_torchrun_does_not_restart_a_job_that_was_stopped_and_a_compiled_matmul_is_seen(cluster):
    defect = Defect("aten.mm.out", rate=0.2)
    cluster.start(
        "watch", "watch", "--out", cluster.out, *EAGER, "--", *job(FOR_EVER, "ddp compile"), env=defect.environment()
    )
    run = cluster.finish("watch")
    assert (run.code, run.result["attribution"]["op"]) == (11, "aten.mm.out")
    assert len(run.events("joined")) == 2 and "what torch.compile has fused" in run.result["coverage"]["unseen"]


FOLLOWS_A_HEALTHY_TWIN = """
import os, time, torch
torch.manual_seed(0)
weight, twin = (torch.nn.Parameter(torch.full((8, 8), 0.3)) for _ in range(2))
optimizer, wrong, step = torch.optim.SGD([weight, twin], 0.1), [], 0
while not os.path.exists("faulty") or step < wrong[-1] + 300:
    step, x = step + 1, torch.randn(8, 8)
    # The in-place form has a kernel of its own, which is healthy.
    torch.nn.functional.silu(x * weight).square().sum().backward()
    torch.nn.functional.silu(x * twin, inplace=True).square().sum().backward()
    optimizer.step(), optimizer.zero_grad()
    if not torch.equal(weight, twin):
        wrong.append(step)
        weight.data.copy_(twin)
    time.sleep(0.002)
print(wrong[-1], step)
"""


@pytest.mark.extended
def test_a_convicted_operator_is_corrected_so_that_the_weights_move_as_on_a_healthy_device(tmp_path):
    command = sys.executable, "-c", FOLLOWS_A_HEALTHY_TWIN
    run = watch(tmp_path, command, *EAGER, "--on-fault", "correct", defect=Defect(SILU, rate=0.2))
    (acted,), (last_wrong, last_step) = run.events("acted"), map(int, run.stdout.split())
    assert (run.code, acted.action) == (11, "correcting") and last_wrong < acted.step < last_step - 200
    assert run.events("node-checked")[-1].work.corrected > 20 and "is verified" in run.result["reason"]


@pytest.mark.extended
@pytest.mark.parametrize(
    ("on_fault", "rate", "said"), [("continue", 0.2, "left running"), ("correct", 0.5, "too often")]
)
def test_what_follows_a_conviction(tmp_path, on_fault, rate, said):
    command = job(FOR_EVER if on_fault == "correct" else 300)
    run = watch(tmp_path, command, *EAGER, "--on-fault", on_fault, defect=Defect(SILU, rate), PAUSE="0.04")
    assert run.code == 11 and said in run.result["reason"] and bool(run.stdout) == (on_fault == "continue")
    assert ("the job is still running on it" in (tmp_path / "faulty").read_text()) == (on_fault == "continue")


@pytest.mark.parametrize(
    ("kinds", "variables", "check", "said"),
    [
        ("checkpoint draws", {}, "recompute", "draws random numbers"),
        ("bypass", {}, "replicas", "never called its DistributedDataParallel"),
        ("", Defect(SILU, 0.5, "lowest", "threads").environment() | {"THREADS": "2"}, None, "with 2 threads"),
    ],
    ids=["a recomputation that draws", "a script that bypasses DDP", "a racing operator"],
)
def test_what_software_explains_is_reported_once_with_its_line_and_accuses_nobody(
    tmp_path, kinds, variables, check, said
):
    run = watch(tmp_path, job(150, kinds), *LIFTED, **variables)
    (hit,) = run.result["hits"]
    assert (run.code, run.result["verdict"], hit["outcome"]) == (0, None, "software") and check in (None, hit["check"])
    assert said in hit["detail"] and "watched.py:" in hit["source"] and hit["source"] in run.stderr
    if check == "recompute":
        assert run.result["checks"][check] == {"runs": 3, "wrong": 3}


@pytest.mark.extended
def test_a_weight_that_flips_in_one_replica_is_reported_and_convicts_nobody(tmp_path):
    run = watch(tmp_path, job(100, "ddp flip"), *LIFTED)
    first = run.result["hits"][0]
    assert (run.code, run.result["verdict"], first["check"], first["outcome"]) == (0, None, "replicas", "undecided")
    assert first["step"] > 5 and "SUSPICIOUS" in run.stderr and "no fault seen" not in run.stderr


@pytest.mark.extended
def test_two_replicas_that_differ_name_both_nodes_and_neither_gets_a_sighting(cluster):
    run, codes, marked = watch_two_nodes(cluster, LIFTED, (sys.executable, SCRIPTS / "watched.py", 100, "ddp", "flip"))
    assert (codes, marked) == ([0, 0], []) and "SUSPICIOUS bad, good:" in run.stderr
    devices = json.loads(pairing("history", run.folder, "--json").stdout)["devices"]
    assert devices and all(each["verdict"] != "diverged" and not each["sightings"] for each in devices)


@pytest.mark.extended
def test_a_node_that_dies_is_said_to_have_gone_silent(cluster):
    start_two_nodes(cluster, (), ("env", "PAUSE=0.05", sys.executable, SCRIPTS / "watched.py", FOR_EVER, "ddp"))
    wait_until(lambda: steps_stored(cluster.out) > 20)
    for each in [cluster.processes["bad"], *cluster.processes["bad"].children(recursive=True)]:
        each.kill()
    (unwatched,) = cluster.finish("good").events("unwatched")
    assert (unwatched.host, unwatched.why) == ("bad", "its `pairing watch` went silent")


@pytest.mark.parametrize(
    ("command", "defect"),
    [
        (("run", *SMALL_JOB, "--steps", "2"), Defect(MM)),
        (("sweep", *SMALL_JOB, "--rounds", "3"), Defect(SILU, tie="dtype")),
        pytest.param(("run", *script()), Defect(SOFTMAX, tie="values"), marks=pytest.mark.extended),
    ],
    ids=["a pair", "a sweep", "a paired script"],
)
def test_a_kernel_that_is_always_wrong_on_the_one_device_of_a_run_is_no_match(tmp_path, command, defect):
    run = pairing(*command, out=tmp_path / "run", env=defect.environment())
    assert (run.code, run.result["culprit"]) == (10, None) and f"{defect.op} " in run.stdout and "float64" in run.stdout
