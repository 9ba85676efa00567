"""The page, `status`, the report and the metrics give one account of a run."""

import os
from pathlib import Path

import pytest

from pairing.compare.mismatch import Difference
from pairing.config.job import Job
from pairing.guards.alarms import Alarm
from pairing.probe.keys import WorkloadKind
from pairing.report.liveness import Liveness, keep_liveness
from pairing.report.metrics import RunCollector
from pairing.report.page_data import view_of
from pairing.report.present import present_of
from pairing.report.result import result_of
from pairing.report.status import Status, read_run
from pairing.store.events import Ended, Failed, Started
from pairing.store.folder import RunFolder
from pairing.store.kinds import RunKind
from pairing.store.state import RunState
from tests.support.events import REFERENCE, attempts, changed, handshake, mismatch, step
from tests.support.sweeps import Swept

ALIVE, GONE = Liveness(True), Liveness(False)
FROZEN = Liveness(True, "The reference's rank 0 has been frozen.", {"reference": "stalled", "suspect": "running"})
CLEAN, FAILED = [*handshake(), step(1)], Failed(failure="stalled", role=REFERENCE, detail="froze")
GUARDED = [
    Started(job=Job(guard=["qk-recompute"]), kind=RunKind.TRAIN),
    Alarm(step=1, guard="qk-recompute", outcome="corruption"),
]


@pytest.mark.parametrize(
    ("events", "liveness", "status", "host"),
    [
        (handshake(), ALIVE, "waiting", "flagged"),
        (CLEAN, ALIVE, "running", "flagged"),
        (CLEAN, FROZEN, "stalled", "good"),
        (CLEAN, GONE, "killed", "flagged"),
        ([*CLEAN, FAILED, Ended()], GONE, "inconclusive", "good"),
        ([*CLEAN, FAILED, Ended()], Liveness(True, is_restarting=True), "restarting", "good"),
        ([*CLEAN, mismatch(2)], ALIVE, "investigating", "flagged and good"),
        ([*CLEAN, mismatch(2)], GONE, "diverged", "flagged and good"),
        ([*CLEAN, mismatch(2), *attempts(2, "aa", "bb")], ALIVE, "diverged", "flagged and good"),
        ([*CLEAN, mismatch(2), *attempts(2, "aa", "ba")], FROZEN, "faulty", "flagged"),
        ([*handshake(Job(tp=2, max_replays=0)), mismatch(1)], ALIVE, "diverged", "flagged and good"),
        (
            [*changed(CLEAN, workload=WorkloadKind.SCRIPT), mismatch(2), step(2), step(3)],
            ALIVE,
            "investigating",
            "flagged and good",
        ),
        (GUARDED, ALIVE, "alarm", "this host"),
        ([*GUARDED, Ended()], GONE, "alarm", "this host"),
        (Swept({"a": "oo", "b": "oo"}).events, ALIVE, "running", "a, b"),
        (Swept({"a": "oo", "b": "oo", "c": "ox"}).events, ALIVE, "investigating", "c"),
    ],
)
def test_every_view_gives_the_same_state(events, liveness, status, host):
    state = RunState.of(events)
    now, view, row = present_of(state, liveness), view_of(state, liveness, Path()), Status.of(state, liveness)
    gauges = {
        each.name: each.samples[0].value for each in RunCollector(state, lambda: liveness, "").collect() if each.samples
    }
    assert (view["status"], view["host"], row.row[0]) == (status, host, host)
    assert (
        gauges["pairing_stalled"] == (row.row[2] in ("stalled", "restarting"))
        and gauges["pairing_running"] != view["is_over"]
    )
    assert now.life == "ended" or (
        status in row.text.splitlines()[0].lower() and row.result["reason"] == view["reason"]
    )
    assert bool(view["warning"]) == (status in ("faulty", "diverged") and liveness != ALIVE)


def test_a_folder_shows_a_stall_that_its_coordinator_sees_and_a_coordinator_that_is_frozen(tmp_path):
    folder = RunFolder.create(tmp_path)
    for event in CLEAN:
        folder.append(event)
    with folder.in_use():
        keep_liveness(folder, FROZEN)
        assert read_run(tmp_path)[1] == FROZEN
        keep_liveness(folder, ALIVE), os.utime(tmp_path / "liveness.json", (0, 0))
        assert "coordinator has given no sign of life" in present_of(*read_run(tmp_path)).reason
    keep_liveness(folder, FROZEN)
    assert present_of(*read_run(tmp_path)).status == "killed"


def test_bits_are_shown_as_the_culprits_departure_and_stored_as_the_suspects():
    flipped = Difference(
        dtype="float32", size=9, elements=1, largest=1, bits_set=[0] * 32, bits_cleared=[0] * 30 + [1, 0]
    )
    state = RunState.of([*CLEAN, mismatch(2, difference=flipped), *attempts(2, "ba", "aa"), step(2)])
    view = view_of(state, ALIVE, Path())
    assert view["plots"]["flips"] == [[30, "exponent", "0→1", 1]] and "went 0→1" in Status.of(state, ALIVE).text
    assert [each["direction"] for each in result_of(state)["evidence"]["flips"]] == ["1→0"]
