"""A watch never harms its job, and says so when it has stopped watching."""

import os
import signal
import socket
import subprocess
import sys
import urllib.request

import psutil
import pytest

from tests.support.commands import PAIRING, free_address, is_gone, pairing, wait_until
from tests.support.defective_pairs import SILU
from tests.support.kernels import Defect
from tests.support.watching import FOR_EVER, HEALTHY_JOBS, LIFTED, job, watch_two_nodes

IN_CI = ("ddp checkpoint",)
VARIES = ("unseeded dropout", "race")
UNTIL_TOLD = """
import os, sys, time, torch
optimizer = torch.optim.SGD([weight := torch.nn.Parameter(torch.rand(8, 8))], 0.01)
while not os.path.exists("done"):
    (weight @ weight).tanh().sum().backward(), optimizer.step(), time.sleep(0.01)
print("trained")
sys.exit(3)
"""


@pytest.mark.parametrize(
    "kinds", [pytest.param(x, marks=() if x in IN_CI else pytest.mark.extended) for x in HEALTHY_JOBS]
)
def test_a_healthy_job_keeps_its_bits_draws_graphs_and_output(tmp_path, kinds):
    run = pairing("watch", *LIFTED, "--", *job(40, kinds), out=tmp_path / "run", cwd=tmp_path)
    checks, coverage = run.result["checks"], run.result["coverage"]
    assert (run.code, run.result["verdict"], run.result["watched"]) == (0, None, True), run.stderr
    assert (
        checks["repeat"]["runs"] and checks["reroute"]["runs"] and 0 < coverage["checked"] < coverage["checkable"] < 1
    )
    assert bool(checks["replicas"]["runs"]) == any(each in kinds for each in ("ddp", "tensor-parallel", "apart"))
    assert bool(checks["recompute"]["runs"]) == any(each in kinds for each in ("checkpoint", "reentrant", "trainer"))
    if kinds not in VARIES:
        plain = subprocess.run(job(40, kinds), capture_output=True, text=True, cwd=tmp_path, check=True)
        assert sorted(run.stdout.splitlines()) == sorted(plain.stdout.splitlines()) != []
    if kinds not in ("race", "apart"):
        assert not run.result["hits"] and "no fault seen" in run.stderr and "match" not in run.stderr.lower()


def test_a_command_keeps_its_input_output_and_exit_code_and_one_that_never_trains_is_not_called_clean(tmp_path):
    command = *PAIRING, "watch", "--out", tmp_path / "run", "--", "sh", "-c", "cat; echo oops >&2; exit 7"
    done = subprocess.run(command, input="hello", capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (7, "hello") and "oops\n" in done.stderr
    assert "UNWATCHED" in done.stderr and "Nothing was checked" in done.stderr


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_reaches_the_job_once_and_its_death_is_the_watchs(tmp_path, send):
    script = (
        "import signal, time\nsignal.signal(10, lambda *_: print('got', flush=True))\nprint(flush=True)\ntime.sleep(99)"
    )
    command = *PAIRING, "watch", "--out", tmp_path / "run", "--", sys.executable, "-c", script
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as watch:
        watch.stdout.readline()
        wait_until(lambda: "node-checked" in (tmp_path / "run/events.jsonl").read_text())
        send(watch.pid, signal.SIGUSR1)
        assert watch.stdout.readline() == "got\n"
        wait_until(lambda: sum(not is_gone(each) for each in psutil.Process(watch.pid).children()) == 3)
        send(watch.pid, signal.SIGTERM)
        assert watch.stdout.read() == ""
    assert watch.returncode == -signal.SIGTERM


def start_watching(cluster, *flags, script=UNTIL_TOLD, **how):
    line = "watch", "--out", cluster.out, *LIFTED, *flags, "--", sys.executable, "-c", script
    watch = cluster.start("watch", *line, cwd=cluster.folder, **how)
    wait_until(lambda: (events := cluster.out / "events.jsonl").exists() and '"repeat":' in events.read_text())
    cluster.everyone()
    return watch, next(each for each in watch.children() if "--as-coordinator" in each.cmdline())


def assert_unwatched_and_unharmed(cluster):
    wait_until(lambda: "no longer watched" in pairing("status", cluster.out).stdout)
    wait_until(lambda: "no longer watched" in (cluster.folder / "watch.err").read_text())
    (cluster.folder / "done").touch()
    run = cluster.finish("watch")
    assert (run.code, run.stdout) == (3, "trained\n") and "UNWATCHED" in run.stderr and "Traceback" not in run.stderr
    cluster.assert_all_end()


@pytest.mark.parametrize("how", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.extended)])
def test_the_job_outlives_its_coordinator(cluster, how):
    start_watching(cluster)[1].send_signal(how)
    assert_unwatched_and_unharmed(cluster)


@pytest.mark.extended
def test_the_job_outlives_a_full_disk(cluster):
    coordinator = start_watching(cluster)[1]
    coordinator.rlimit(psutil.RLIMIT_FSIZE, ((cluster.out / "events.jsonl").stat().st_size,) * 2)
    assert_unwatched_and_unharmed(cluster)


def test_the_job_outlives_an_error_in_pairings_own_code(cluster):
    spoil = "import pairing.sampling.kept_call as ours; os.path.exists('spoil') and setattr(ours, '_copy_of', None); "
    script = UNTIL_TOLD.replace("    (weight @", f"    {spoil}(weight @")
    start_watching(cluster, "--http", http := free_address(), script=script)

    def is_active():
        lines = urllib.request.urlopen(f"http://{http}/metrics").read().decode().splitlines()
        return next(line for line in lines if line.startswith("pairing_watch_active{")).endswith(" 1.0")

    assert is_active()
    (cluster.folder / "spoil").touch()
    wait_until(lambda: not is_active())
    assert_unwatched_and_unharmed(cluster)


@pytest.mark.extended
def test_the_job_outlives_the_watch_itself(cluster):
    start_watching(cluster)[0].kill()
    wait_until(lambda: "no longer watched" in pairing("status", cluster.out).stdout)
    (cluster.folder / "done").touch()
    wait_until(lambda: (cluster.folder / "watch.out").read_text() == "trained\n")
    cluster.assert_all_end()


@pytest.mark.extended
def test_a_node_that_cannot_reach_the_coordinator_still_watches_itself(tmp_path):
    host, _, port = free_address().rpartition(":")
    with socket.socket(type=socket.SOCK_DGRAM) as claim:  # As another node's `pairing watch` on this host would.
        claim.bind((host, int(port)))
        flags = "--coordinator", f"{host}:{port}", "--host", "n7", *LIFTED
        run = pairing("watch", *flags, "--", *job(FOR_EVER), out=tmp_path / "run", env=Defect(SILU, 0.2).environment())
    assert run.code == 11 and "watches itself alone" in run.stderr and (tmp_path / "run-n7/result.json").exists()


@pytest.mark.extended
def test_a_node_whose_job_drops_our_import_path_is_not_called_clean(cluster):
    command = "sh", "-c", '[ "$RANK" = 1 ] && unset PYTHONPATH; exec "$@"', "sh", *job(30)
    run, codes, _ = watch_two_nodes(cluster, LIFTED, command)
    assert (codes, run.result["watched"]) == ([0, 0], False) and "UNWATCHED bad" in run.stderr
