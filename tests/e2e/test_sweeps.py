"""Real sweeps, with defects that Pairing is not told of."""

import json
import os

import pytest

from tests.support.commands import AMPLE, QUICK, pairing, wait_until
from tests.support.defective_pairs import MM, SILU, SMALL_JOB, script
from tests.support.kernels import Defect
from tests.support.scripts import written_script

JOB = (*SMALL_JOB, "--attribution-budget", AMPLE)
needs_two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one core cannot vote")


def start(cluster, flags, environments, command=(), num_nodes=None):
    cluster.start(
        "coordinator",
        "sweep",
        "--listen",
        cluster.address,
        "--out",
        cluster.out,
        "--nodes",
        num_nodes or len(environments),
        *flags,
    )
    for host, variables in environments.items():
        (home := cluster.folder / host).mkdir()
        line = ("worker", "--coordinator", cluster.address, "--host", host, *command)
        cluster.start(host, *line, env={"PAIRING_STATE_DIR": str(home)} | variables, cwd=home)


def finish(cluster):
    run = cluster.finish()
    assert "Traceback" not in run.stderr, run.stderr
    return run, {node["host"]: node for node in run.result["nodes"]}


def stored(cluster):
    return path.read_text() if (path := cluster.out / "events.jsonl").exists() else ""


@pytest.mark.parametrize(
    "defects",
    [
        {},
        {"c": Defect(SILU, tie="dtype")},
        pytest.param({"a": Defect(SILU, rate=0.5), "e": Defect(MM, error="exponent")}, marks=pytest.mark.extended),
        pytest.param(dict.fromkeys("abd", Defect(SILU)), marks=pytest.mark.extended),
    ],
    ids=["none", "one, in one type", "two", "a majority"],
)
def test_just_the_bad_nodes_among_five_are_convicted_and_marked(cluster, defects):
    start(
        cluster,
        (*JOB, "--rounds", "4"),
        {host: defects[host].environment() if host in defects else {} for host in "abcde"},
    )
    run, nodes = finish(cluster)
    assert {host: node["verdict"] for host, node in nodes.items()} == {
        host: "faulty" if host in defects else "match" for host in "abcde"
    }, run.stdout
    assert {host: cluster.finish(host).code for host in "abcde"} == {host: 11 * (host in defects) for host in "abcde"}
    assert {path.parent.name for path in cluster.folder.glob("*/faulty")} == defects.keys()
    assert run.code == 11 * bool(defects) and "float32, bfloat16, float16" in run.stdout
    for host, defect in defects.items():
        paired = json.loads((cluster.out / nodes[host]["pairings"][-1] / "result.json").read_text())
        assert nodes[host]["culprit"]["host"] == host and paired["attribution"]["op"] == defect.op
    if defects.keys() == {"c"}:
        assert (nodes["c"]["rounds"]["wrong"], run.result["attribution"]["dtype"]) == (1, "bfloat16")
        assert (cluster.out / run.result["reproducer"] / "repro.py").exists()


@pytest.mark.extended
@needs_two_cores
def test_one_bad_core_is_named_and_a_trace_of_a_healthy_host_tests_a_lone_one(tmp_path):
    core, trace = max(os.sched_getaffinity(0)), tmp_path / "healthy.trace"
    assert pairing("sweep", *JOB, "--rounds", "3", "--save-trace", trace, out=tmp_path / "healthy").code == 0
    one = pairing(
        "sweep", *JOB, "--rounds", "2", out=tmp_path / "one", env=Defect(SILU, tie="core", core=core).environment()
    )
    assert (one.code, one.result["culprit"]["core"]) == (11, core), one.stdout
    timed = pairing("sweep", "--trace", trace, "--duration", "6s", out=tmp_path / "timed")
    assert timed.code == 0 and all(node["rounds"]["runs"] > 3 for node in timed.result["nodes"]), timed.stdout
    whole = pairing("sweep", "--trace", trace, out=tmp_path / "whole", env=Defect(SILU).environment())
    assert whole.code == 10 and "differs from the trace in 3 of its 3 rounds" in whole.stdout
    assert pairing("verify", "--trace", trace).code == 2


@needs_two_cores
def test_a_fault_that_never_comes_back_is_convicted_by_its_replay(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"""import os, sys
is_first = "pairing.sweep.round_rank" in sys.orig_argv and not os.path.exists("{tmp_path}/struck")
if is_first and os.sched_getaffinity(0) == {{{max(os.sched_getaffinity(0))}}}:
    import itertools, torch.nn.functional as F
    open("{tmp_path}/struck", "w").close()
    silu, calls = F.silu, itertools.count()
    F.silu = lambda x: silu(x) + 1 if next(calls) == 9 else silu(x)
""")
    run = pairing("sweep", *QUICK, "--rounds", "3", out=tmp_path / "run", env={"PYTHONPATH": str(tmp_path)})
    assert (run.code, run.result["culprit"]["core"]) == (11, max(os.sched_getaffinity(0))), run.stdout
    assert "seen once" in run.stdout and "round 2 (bfloat16)" in run.stdout


@pytest.mark.extended
def test_a_users_script_is_swept(cluster):
    start(
        cluster,
        ("--reruns", "1", "--attribution-budget", AMPLE),
        {"a": {}, "b": Defect(SILU).environment(), "c": {}},
        script(),
    )
    run, nodes = finish(cluster)
    assert [nodes[host]["verdict"] for host in "abc"] == ["match", "faulty", "match"], run.stdout
    assert run.result["first_divergence"]["op"] == SILU


@pytest.mark.extended
def test_nodes_that_are_dead_frozen_absent_odd_or_without_the_token_hold_nobody_up(cluster, monkeypatch):
    monkeypatch.setenv("PAIRING_TOKEN", "right")
    environments = {
        "a": {},
        "b": {},
        "dead": {},
        "frozen": {},
        "odd": {"MKL_CBWR": "AUTO"},
        "stranger": {"PAIRING_TOKEN": "wrong"},
    }
    start(cluster, (*JOB, "--rounds", "2", "--timeout", "25s", "--reconnect", "2s"), environments)
    wait_until(lambda: stored(cluster).count("node-connected") == 5)
    cluster.everyone(), cluster.processes["dead"].kill(), cluster.processes["frozen"].suspend()
    run, nodes = finish(cluster)
    verdicts = {"a": "match", "b": "match", "odd": "not-comparable"} | dict.fromkeys(
        ["dead", "frozen", None], "inconclusive"
    )
    assert {host: node["verdict"] for host, node in nodes.items()} == verdicts and run.code == 12, run.stdout
    assert "MKL_CBWR" in nodes["odd"]["reason"] and "did not join" in nodes[None]["reason"]
    assert (cluster.finish("stranger").code, cluster.finish("a").code) == (2, 0)


def test_a_killed_coordinator_leaves_a_readable_folder_and_its_workers_end(cluster):
    start(cluster, (*JOB, "--duration", "5m", "--reconnect", "2s"), {"a": {}, "b": {}})
    wait_until(lambda: "rounds-done" in stored(cluster))
    cluster.everyone(), cluster.processes["coordinator"].kill(), cluster.assert_all_end()
    found = pairing("status", cluster.out, "--json")
    assert found.code == 13 and [node["verdict"] for node in json.loads(found.stdout)["nodes"]] == ["inconclusive"] * 2
    assert pairing("report", cluster.out, "--csv", "--ocp", "--bundle").code == 0


@needs_two_cores
def test_nodes_that_agree_on_nans_do_not_pass(tmp_path):
    run = pairing("sweep", *JOB, "--rounds", "1", "--steps", "3", "--lr", "1e30", out=tmp_path)
    assert run.code == 14 and "not finite in round 1" in run.stdout


def test_a_pairing_that_cannot_write_its_folder_says_so(cluster):
    start(cluster, (*JOB, "--rounds", "1"), {"a": {}, "b": Defect(SILU).environment()})
    wait_until(lambda: stored(cluster))
    (cluster.out / "pairings").touch()
    run, _ = finish(cluster)
    assert run.code == 10 and "cannot write to pairings/1" in run.stdout and "third node" not in run.stdout, run.stdout


def test_nodes_whose_script_ends_early_do_not_pass(cluster, tmp_path):
    start(cluster, ("--steps", "9"), {"a": {}, "b": {}}, written_script(tmp_path))
    run, _ = finish(cluster)
    assert run.code == 13 and "only 4 of the 9 steps" in run.stdout, run.stdout
