"""Faults that Pairing's injector knows nothing of."""

import json

import pytest

from tests.support.commands import QUICK, inject, pairing
from tests.support.programs import SCRIPTS

BROKEN = SCRIPTS / "broken"


def pair(cluster, role, how, *job):
    """Returns the run, and the roles that marked their node."""
    cluster.coordinator(*QUICK, *job, "--steps", "3")
    for each, host in (("reference", "good"), ("suspect", "flagged")):
        (cluster.folder / each).mkdir()
        broken = {"PYTHONPATH": str(BROKEN), "BROKEN": how} if each == role else {}
        cluster.worker(each, "--host", host, env={"PAIRING_STATE_DIR": str(cluster.folder / each)} | broken)
    runs = [cluster.finish(name) for name in ("coordinator", "reference", "suspect")]
    assert not any("Traceback" in run.stderr for run in runs)
    return runs[0], [path.parent.name for path in cluster.folder.glob("*/faulty")]


def test_a_weight_that_flips_in_memory_marks_its_own_node(cluster):
    run, marked = pair(cluster, "reference", "weight")
    assert (run.code, run.result["attribution"]["evidence"], marked) == (11, ["memory"], ["reference"]), run.stdout


@pytest.mark.parametrize(("role", "how"), [("suspect", "crash in replay"), ("reference", "crash in fetch")])
def test_a_crash_after_a_mismatch_loses_neither(cluster, role, how):
    run, marked = pair(cluster, role, how, *inject("site=head,step=2"))
    assert (run.code, run.first, marked) == (10, (2, 0, "forward", "head"), [])
    (warning,) = [each["detail"] for each in run.result["warnings"] if each["kind"] == "side-failed"]
    assert warning.startswith(f"the {role} (") and "SIGSEGV" in warning and "hardware logs" in warning
    assert ("the replay of step 2" in warning) == (how == "crash in replay")
    assert warning in pairing("status", cluster.out).stdout and pairing("report", cluster.out, "--csv").code == 0
    assert json.dumps(warning)[1:-1] in (cluster.out / "report.html").read_text()
    assert len((cluster.out / "csv/mismatches.csv").read_text().splitlines()) == 2
