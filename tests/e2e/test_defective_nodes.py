"""Real pairs, one of whose nodes has a defective kernel in every process."""

import json
import sys
import urllib.request
import zipfile

import pytest

from tests.support.commands import free_address, pairing, wait_until
from tests.support.defective_pairs import MM, SILU, SMALL_JOB, SOFTMAX, run_pair, run_reproducer, script
from tests.support.kernels import Defect
from tests.support.programs import ROOT


@pytest.mark.smoke
def test_one_command_gives_the_vendor_a_file_that_shows_the_fault_without_pairing(cluster, tmp_path):
    defect = Defect(SILU)
    run, marked = run_pair(cluster, (*SMALL_JOB, "--fail-fast"), suspect=defect.environment())
    assert (run.code, run.result["first_divergence"]["op"], marked) == (11, SILU, ["suspect"]), run.stdout
    assert [(each["bit"], each["count"]) for each in run.result["attribution"]["values"]["flips"]] == [(31, 1)]
    assert run.result["evidence"]["periods"] == []

    pairing("report", run.folder, "--bundle")
    with zipfile.ZipFile(run.folder / "bundle.zip") as bundle:
        first, *_ = bundle.namelist()
        bundle.extractall(vendor := tmp_path / "vendor")
    summary = (vendor / first).read_text()
    assert all(words in summary for words in ("suspect-node", "serial", SILU, "float32", "100%", "python repro.py"))
    assert len(summary.splitlines()) < 50 and "pairing run" not in (vendor / "reproduce.txt").read_text()

    (vendor / "reproducer/pairing.py").write_text("raise ImportError")
    wrong, right = (run_reproducer(vendor / "reproducer", "--runs", "50", defect=each) for each in (defect, None))
    assert (
        (wrong.returncode, right.returncode) == (1, 0)
        and "wrong in 50 of 50" in wrong.stdout
        and "wrong bits: 31" in wrong.stdout
    )


@pytest.mark.extended
def test_a_script_whose_kernel_is_wrong_half_the_time_convicts_its_node_and_marks_it(cluster):
    defect = Defect(SOFTMAX, rate=0.5, error="lowest")
    run, marked = run_pair(
        cluster, ("--reruns", "1", "--mode", "drift"), script(steps=30), reference=defect.environment()
    )
    assert (run.code, run.result["first_divergence"]["op"], marked) == (11, SOFTMAX, ["reference"]), run.stdout
    assert run.result["reproducer"] and "Traceback" not in run.stderr


@pytest.mark.extended
def test_a_rank_of_a_distributed_script_is_convicted(cluster):
    torchrun = ("--", sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-port", "{port}")
    defect = Defect(MM, error="exponent")
    command = (*torchrun, ROOT / "examples/distributed.py")
    run, _ = run_pair(cluster, ("--reruns", "1"), command, suspect=defect.environment())
    assert (run.code, run.result["first_divergence"]["op"], run.result["reproducer"]) == (11, MM, "reproducer"), (
        run.stdout
    )


def test_every_view_says_that_attribution_is_under_way_and_a_kill_loses_nothing(cluster):
    address = f"http://{(http := free_address())}"
    cluster.coordinator(*SMALL_JOB, "--model", "small", "--http", http, "--inject", "site=layers.0.mlp,step=1")
    cluster.worker("reference"), cluster.worker("suspect")
    events = cluster.out / "events.jsonl"
    wait_until(lambda: events.exists() and events.read_text().count('"event":"attribution"') > 1)
    cluster.everyone()

    def get(route):
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address + route).read().decode()

    for status in (pairing("status", address), pairing("status", cluster.out)):
        assert status.code == 10 and "attribution is under way" in status.stdout.splitlines()[1]
    view = json.loads(get("/view"))
    assert (view["status"], view["warning"]) == ("investigating", "") and "attribution is under way" in view["reason"]
    assert json.loads(pairing("status", address, "--json").stdout)["verdict"] == "diverged"
    assert 'pairing_attribution_running{pair="run"} 1.0' in get("/metrics")

    cluster.processes["coordinator"].kill()
    cluster.finish()
    status = pairing("status", cluster.out, "--json")
    result = json.loads(status.stdout)
    assert (status.code, result["attribution"]["stage"], result["attribution"]["evidence"]) == (
        11,
        "cut-off",
        ["replay"],
    )
    assert result["attribution"]["suspect"]["runs"] > 0 and "attribution was cut off" in result["reason"]
