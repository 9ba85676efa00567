"""SIGKILL of one of Pairing's own processes loses no finding, and leaves no script running."""

import json
import sys

import pytest

from tests.support.commands import AMPLE, BRIEF, QUICK, inject, pairing, steps_stored, wait_until
from tests.support.defective_pairs import SILU, SMALL_JOB
from tests.support.kernels import Defect
from tests.support.scripts import written_script

ENDLESS = {"each_step": "Path(f'step-{step}').touch(), time.sleep(0.05)", "steps": 10**9}
TORCHRUN = ("-m", "torch.distributed.run", "--standalone")


def kill_once(cluster, name, file):
    wait_until((cluster.folder / file).exists)
    cluster.everyone(), cluster.processes[name].kill()


@pytest.mark.parametrize("launcher", [(), pytest.param(TORCHRUN, marks=pytest.mark.extended)])
def test_a_killed_check_takes_its_script_with_it(cluster, tmp_path, launcher):
    *_, script = written_script(tmp_path, **ENDLESS)
    cluster.start("check", "check", "--", sys.executable, *launcher, script, cwd=tmp_path)
    kill_once(cluster, "check", "step-2")
    cluster.assert_all_end(10)


def test_a_sweeps_killed_worker_takes_its_script_with_it(cluster, tmp_path):
    cluster.start("coordinator", "sweep", "--listen", cluster.address, "--nodes", "2", "--out", cluster.out)
    line = "worker", "--coordinator", cluster.address, *written_script(tmp_path, **ENDLESS)
    cluster.start("worker", *line, cwd=tmp_path)
    kill_once(cluster, "worker", "step-2")
    cluster.processes["coordinator"].kill(), cluster.assert_all_end(10)


@pytest.mark.extended
def test_a_pairs_worker_that_is_killed_in_a_rerun_takes_that_with_it(cluster, tmp_path):
    command = written_script(tmp_path, "if os.system('mkdir once'): Path('rerun').touch(), time.sleep(600)")
    cluster.coordinator(*BRIEF, *inject("site=0,step=2"))
    for role in ("reference", "suspect"):
        (tmp_path / role).mkdir()
        cluster.worker(role, *command, cwd=tmp_path / role)
    wait_until((tmp_path / "suspect/rerun").exists)
    cluster.everyone()
    for process in cluster.processes.values():
        process.kill()
    cluster.assert_all_end(10)


def test_a_killed_recording_of_a_script_keeps_its_finished_steps(cluster, tmp_path):
    command = ("--trace", "t", *written_script(tmp_path, **ENDLESS))
    cluster.start("record", "record", *command, cwd=tmp_path)
    kill_once(cluster, "record", "step-4")
    cluster.assert_all_end(10)
    last = max(int(path.name[5:]) for path in tmp_path.glob("step-*"))
    run = pairing("verify", *command, out=tmp_path / "run", cwd=tmp_path)
    assert run.code == 0 and run.result["steps"] in (last - 1, last), run.stdout


def test_a_killed_recording_of_the_built_in_job_keeps_its_finished_steps(cluster, tmp_path):
    cluster.start(
        "record", "record", "--trace", tmp_path / "t", *QUICK, "--tp", "2", "--steps", "99999", "--out", cluster.out
    )
    cluster.wait_for_step(3)
    for process in cluster.everyone():
        process.kill()
    run = pairing("verify", "--trace", tmp_path / "t", out=tmp_path / "verified")
    assert run.code == 0 and run.result["steps"] >= steps_stored(cluster.out) - 1, run.stdout


def test_a_conviction_outlives_a_sweeps_coordinator(cluster, tmp_path):
    flags = (*SMALL_JOB, "--attribution-budget", AMPLE, "--rounds", "1", "--reconnect", "2s", "--out", cluster.out)
    cluster.start("coordinator", "sweep", "--listen", cluster.address, "--nodes", "3", *flags)
    for host, variables in {"a": {}, "b": Defect(SILU, rate=0.5).environment(), "c": {}}.items():
        (tmp_path / host).mkdir()
        line = "worker", "--coordinator", cluster.address, "--host", host
        cluster.start(host, *line, env=variables | {"PAIRING_STATE_DIR": str(tmp_path / host)})
    events = cluster.out / "pairings/1/events.jsonl"
    wait_until(lambda: events.exists() and '"stage":"reproducing"' in events.read_text())
    cluster.everyone(), cluster.processes["coordinator"].kill(), cluster.assert_all_end()

    assert "pairing-ended" not in (cluster.out / "events.jsonl").read_text()
    status, history = (json.loads(pairing(each, cluster.out, "--json").stdout) for each in ("status", "history"))
    assert (status["verdict"], status["culprit"]["host"]) == ("faulty", "b")
    assert [each["hosts"] for each in history["devices"] if each["verdict"] == "faulty"] == [["b"]]
    assert [path.parent.name for path in tmp_path.glob("*/faulty")] == ["b"] and cluster.finish("b").code == 11
