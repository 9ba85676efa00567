"""Faults that Pairing's injector knows nothing of."""

import json
from pathlib import Path

import pytest

from tests.support.commands import QUICK, inject, pairing

BROKEN = Path(__file__).parent / "scripts/broken"


def pair(cluster, role, how, *job):
    """Returns the run, and the roles that marked their node."""
    cluster.coordinator(*QUICK, *job, *([] if "--steps" in job else ["--steps", "3"]))
    for each, host in (("reference", "good"), ("suspect", "flagged")):
        (cluster.folder / each).mkdir()
        broken = {"PYTHONPATH": str(BROKEN), "BROKEN": how} if each == role else {}
        cluster.worker(each, "--host", host, env={"PAIRING_STATE_DIR": str(cluster.folder / each)} | broken)
    runs = [cluster.finish(name) for name in ("coordinator", "reference", "suspect")]
    assert not any("Traceback" in run.stderr for run in runs)
    return runs[0], [path.parent.name for path in cluster.folder.glob("*/faulty")]


@pytest.mark.parametrize(
    ("role", "how", "job", "evidence", "rank"),
    [
        ("suspect", "weight", "--tp 2", "memory", 1),
        ("reference", "first weight", "--dtype bfloat16 --mode drift", "memory", 0),
        ("suspect", "all-gather", "--dp 2 --mode param-sync", "memory", None),
        ("suspect", "bucket", "--dp 2", "replay", None),
        ("reference", "forward layers.1.mlp 0 digest", "", "replay", 0),
        ("reference", "update head.weight 1 digest", "--steps 2", "memory", 0),
    ],
)
def test_the_broken_side_is_convicted_and_no_more_is_named_than_is_known(cluster, role, how, job, evidence, rank):
    run, marked = pair(cluster, role, how, *job.split())
    assert (run.code, run.result["attribution"], marked) == (11, {"evidence": [evidence]}, [role]), run.stdout
    culprit = run.result["culprit"]
    assert (culprit["role"], culprit["rank"], bool(culprit["device"])) == (role, rank, rank is not None)
    assert "seen once" in run.stdout.splitlines()[0]


@pytest.mark.parametrize(("role", "how"), [("suspect", "crash in replay"), ("reference", "crash in fetch")])
def test_a_crash_after_a_mismatch_loses_neither(cluster, role, how):
    run, marked = pair(cluster, role, how, *inject("site=head,step=2"))
    assert (run.code, run.place, marked) == (10, (2, 0, "forward", "head"), [])
    (warning,) = [each["detail"] for each in run.result["warnings"] if each["kind"] == "side-failed"]
    assert warning.startswith(f"the {role} (") and "SIGSEGV" in warning and "hardware logs" in warning
    assert ("the replay of step 2" in warning) == (how == "crash in replay")
    assert warning in pairing("status", cluster.out).stdout and pairing("report", cluster.out, "--csv").code == 0
    assert json.dumps(warning)[1:-1] in (cluster.out / "report.html").read_text()
    assert len((cluster.out / "csv/mismatches.csv").read_text().splitlines()) == 2
