"""A drill says which of its faults never struck, and each figure counts only what was measured."""

import sys
from pathlib import Path

import pytest

from pairing.config.job import Job
from pairing.report.liveness import Liveness
from pairing.report.page_data import view_of
from pairing.report.status import Status, read_run
from pairing.store.events import Ended
from pairing.store.state import RunState
from pairing.sweep.nodes import Dissent
from tests.support.commands import QUICK, inject
from tests.support.events import attempts, handshake, mismatch, step
from tests.support.memory import run_job
from tests.support.programs import ROOT
from tests.support.sweeps import Swept

ALIVE, STRIKES = Liveness(True), "site=head,step=2,bit=9"
IDLE = ["site=head,probability=1e-9", "site=head,rate=1e-12", "op=aten.silu.default,probability=1e-9"]


def never_struck(run):
    return [each["detail"].split()[1] for each in run.result["warnings"] if each["kind"] == "never-struck"]


def view_in(folder):
    return view_of(*read_run(folder), folder)


def test_a_pair_names_each_fault_that_changed_no_value(tmp_path):
    assert never_struck(run_job(tmp_path, IDLE[0], STRIKES, *IDLE[1:], steps=2, max_replays=0)) == IDLE
    assert sum("never seen to change" in each for each in view_in(tmp_path)["warnings"]) == 3


@pytest.mark.extended
@pytest.mark.parametrize("command", [("run",), ("sweep", "--device", "cpu"), ("record", "--trace", "trace")])
def test_so_does_a_drill_of_a_script(command_here, command):
    faults = [f"site=*,{more}{',node=1' * ('sweep' in command)}" for more in ("probability=1e-9", "step=2")]
    job = *command, "--steps", "2", *(word for each in faults for word in inject(each))
    assert never_struck(command_here(*job, "--", sys.executable, ROOT / "examples/repeatable.py")) == faults[:1]


@pytest.mark.slow
def test_a_fault_that_fits_no_node_ends_a_sweep_with_an_error(cluster):
    job = "sweep", "--listen", cluster.address, "--out", cluster.out, "--nodes", "2", *QUICK
    cluster.start("coordinator", *job, *inject(f"{STRIKES},node=2"))
    for host in "ab":
        cluster.start(host, "worker", "--coordinator", cluster.address, "--host", host)
    assert (run := cluster.finish()).code == 2 and "node=2: no such node" in run.stderr
    assert [cluster.finish(host).code for host in "ab"] == [2, 2] and view_in(cluster.out)["status"] == "inconclusive"


def test_frequency_leaves_out_what_was_not_measured_and_a_nan_has_its_place_among_severities(tmp_path):
    faults = "site=layers.0.mlp,step=1,bit=22", "site=layers.0.mlp,step=2,kind=nan"
    run = run_job(tmp_path / "spread", *faults, mode="param-sync", steps=2, max_replays=0)
    lines = view_in(run.folder)["plots"]["lines"]
    assert lines["frequency"][2] > 0.9 and lines["severity"][1] > 0 and lines["severity"][2] == "not finite"

    run = run_job(tmp_path / "mixed", *(each.replace("step=1", "step=2") for each in faults), steps=2, max_replays=0)
    assert view_in(run.folder)["plots"]["lines"]["severity"][2] == "not finite"


def test_a_run_says_why_it_stopped_early_and_how_much_time_is_left():
    def progress(*events):
        tiles = view_of(RunState.of(events), ALIVE, Path())["tiles"]
        return next(each["lines"] for each in tiles if each["title"] == "Progress")

    assert progress(*handshake(Job(tp=2, duration="1h")), step(1, seconds=90)) == ["0:58:30 left"]
    convicted = (
        *handshake(),
        step(1),
        mismatch(2),
        *attempts(2, "ba", "aa"),
        Ended(cut_short="the reference is at fault"),
    )
    assert progress(*convicted) == ["stopped early: the reference is at fault"]
    assert "stopped early" in Status.of(RunState.of(convicted), ALIVE).text


def test_a_sweep_under_way_names_its_outlier_and_its_missing_node_and_calls_nobody_inconclusive():
    def banner(swept):
        return (view := view_of(swept.state, ALIVE, Path()))["status"], view["host"]

    assert banner(Swept({"a": "oo", "b": "oo"}, absent=["c"])) == ("joining", "c")
    (early := Swept({"a": "oo", "b": "oo", "c": "oo"})).add(Dissent(node=2, round=3, digest=1, majority=2))
    assert banner(early) == ("investigating", "c")
    text = Status.of(Swept({"a": "oo", "b": "oo", "c": "ox"}).state, ALIVE).text
    assert "1 diverged, 2 with no verdict" in text and "inconclusive" not in text
