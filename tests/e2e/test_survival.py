import signal
import subprocess
import sys
import time

import pytest

from pairing.store.folder import RunFolder
from pairing.store.state import RunState
from pairing.verdict.rules import judge
from tests.support.commands import QUICK, pairing, steps_stored, wait_until
from tests.support.programs import SCRIPTS, as_root

ENDLESS = (*QUICK, "--duration", "10m", "--reconnect", "2s")


@pytest.mark.parametrize(
    ("victim", "said"),
    [("rank", "suspect (rank 1 on"), ("suspect", "was lost"), ("coordinator", "coordinator was killed")],
)
def test_a_kill_ends_everyone_and_never_passes(cluster, victim, said):
    cluster.pair(*ENDLESS, "--tp", "2")
    (cluster.ranks("suspect")[1] if victim == "rank" else cluster.processes[victim]).kill()
    cluster.assert_all_end()
    judgement = judge(RunState.of(RunFolder(cluster.out).events()))
    assert judgement.verdict == "inconclusive" and said in judgement.reason
    assert cluster.finish("reference").code == 13 and "Traceback" not in cluster.finish("suspect").stderr


@pytest.mark.parametrize("number", [pytest.param(signal.SIGINT, marks=pytest.mark.extended), signal.SIGTERM])
def test_a_signal_is_a_clean_stop_with_a_result(cluster, number):
    cluster.start("run", "run", *ENDLESS, "--out", cluster.out)
    cluster.wait_for_step(2)
    cluster.processes["run"].send_signal(number)
    cluster.assert_all_end()
    run = cluster.finish("run")
    assert run.code == 13 and number.name in run.result["reason"] and "Traceback" not in run.stderr


@pytest.mark.extended
def test_memory_stays_flat_while_one_side_lags(cluster):
    cluster.coordinator(*ENDLESS), cluster.worker("reference")
    cluster.worker("suspect", env={"PYTHONPATH": str(SCRIPTS / "broken"), "BROKEN": "lag"})
    cluster.wait_for_step(2)
    watched = [cluster.processes["coordinator"], *cluster.ranks("reference"), *cluster.ranks("suspect")]
    cluster.wait_for_step(30)
    before = [process.memory_info().rss for process in watched]
    cluster.wait_for_step(130)
    # A step's probes hold 17 MB, so keeping even a fiftieth of them would show.
    assert all(process.memory_info().rss - rss < 30e6 for process, rss in zip(watched, before, strict=True))
    assert (cluster.folder / "suspect.err").read_text().count("after the reference had computed it") >= 130


@pytest.mark.extended
def test_a_frozen_rank_is_named_at_the_timeout_and_a_slow_one_is_not_cut_off(cluster):
    cluster.pair(*ENDLESS, "--tp", "2", "--timeout", "5s")
    rank = cluster.ranks("suspect")[1]
    for _ in range(3):
        rank.suspend(), time.sleep(2), rank.resume()
        cluster.wait_for_step(steps_stored(cluster.out) + 1)
    rank.suspend()
    run = cluster.finish()
    assert run.code == 13 and "suspect (rank 1" in run.result["reason"] and "its last probe was step" in run.stdout
    cluster.assert_all_end()


def test_a_crash_names_its_side_and_says_that_the_other_passed(tmp_path):
    code = """import os, torch
weight = torch.nn.Parameter(torch.ones(2)); optimizer = torch.optim.SGD([weight], lr=0.1)
for step in (1, 2, 3):
    assert (os.environ["PAIRING_RUN"], step) != ("2", 2), "illegal memory access"
    weight.sum().backward(); optimizer.step()"""
    run = pairing("run", "--", sys.executable, "-c", code, out=tmp_path)
    assert run.code == 14 and run.result["reason"].startswith("The suspect (")
    assert run.result["reason"].endswith("illegal memory access; the reference passed step 2.")
    assert "the suspect alone failed; read its hardware logs" in run.stdout.splitlines()[0]
    assert run.result["workers"]["suspect"]["devices_tested"][0] in run.result["reason"]


def test_a_full_disk_is_a_clear_error_and_never_a_match(tmp_path):
    as_root("mount", "-t", "tmpfs", "-o", "size=32k", "tmpfs", tmp_path, why="mount a small disk")
    try:
        run = pairing("run", *QUICK, "--steps", "1000", out=tmp_path / "run")
        assert run.code == 13 and "No space left on device" in run.stdout
        stored = RunState.of(RunFolder(tmp_path / "run").events())
        assert stored.training.steps > 0 and judge(stored).verdict == "inconclusive"
    finally:
        subprocess.run(["umount", tmp_path], check=True)


PREEMPTIBLE = """import signal, sys, time, torch
signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
weight = torch.nn.Parameter(torch.ones(2)); optimizer = torch.optim.SGD([weight], lr=0.1)
for step in range(5000):
    weight.sum().backward(); optimizer.step(); time.sleep(0.2)"""


@pytest.mark.parametrize("roles", [("reference", "suspect"), pytest.param(("suspect",), marks=pytest.mark.extended)])
def test_a_script_that_a_signal_ends_with_status_0_is_inconclusive(cluster, roles):
    cluster.coordinator("--steps", "5000")
    for role in ("reference", "suspect"):
        cluster.worker(role, "--", sys.executable, "-c", PREEMPTIBLE)
    cluster.wait_for_step(2)
    for role in roles:
        cluster.processes[role].children()[0].terminate()
    run = cluster.finish()
    assert run.code == 13 and "ended early, after SIGTERM" in run.result["reason"] and "hardware" not in run.stdout


def test_a_signal_after_the_last_step_loses_no_result(cluster):
    cluster.start("run", "run", *QUICK, "--steps", "2", "--out", cluster.out)
    cluster.wait_for_step(2)
    cluster.processes["run"].terminate()
    run = cluster.finish("run")
    assert (run.code, run.result["verdict"]) == (0, "match") and run.stdout.startswith("MATCH")


@pytest.mark.extended
def test_a_frozen_coordinator_blames_no_worker(cluster):
    cluster.pair(*ENDLESS, "--timeout", "5s")
    coordinator = cluster.processes["coordinator"]
    coordinator.suspend(), time.sleep(4), coordinator.resume()
    cluster.wait_for_step(steps_stored(cluster.out) + 3)
    coordinator.suspend()
    assert [cluster.finish(role).code for role in ("reference", "suspect")] == [13, 13]
    coordinator.resume()
    run = cluster.finish()
    assert run.code == 13 and "the coordinator itself was frozen" in run.result["reason"] and not run.events("failed")


def test_ctrl_c_during_start_up_prints_no_traceback(cluster):
    for number, module in enumerate(("_pydantic_core", "cygrpc", "_multiarray_umath")):
        process = cluster.start(module, "run", *ENDLESS, "--out", cluster.folder / str(number))
        wait_until(lambda: any(module in each.path for each in process.memory_maps()))  # noqa: B023
        process.send_signal(signal.SIGINT)
        run = cluster.finish(module)
        assert run.code == 13 and "Traceback" not in run.stderr
