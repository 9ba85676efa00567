"""What a `match` may claim, and what it must say beside that."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pairing.config.job import Job
from pairing.guards.alarms import Alarm
from pairing.hardware.inventory import Device, System
from pairing.probe.keys import WorkloadKind
from pairing.report.liveness import Liveness
from pairing.report.page_data import view_of
from pairing.report.result import result_of
from pairing.report.summary import headline, summary
from pairing.store.events import Detected, Ended, Failed, Resumed, Started
from pairing.store.kinds import RunKind
from pairing.store.state import RunState
from pairing.verdict.rules import judge
from tests.support.events import COMPARED, REFERENCE, SUSPECT, attempts, changed, handshake, mismatch, step

CPU, GPU = Device(kind="cpu", id="EPYC (2 cores)"), Device(kind="cuda", id="GPU-1")
ONE_MACHINE = {"system": System(name="pod-1", boot_id="b007")}


def finished(start, num_steps=10):
    return RunState.of([*start, *map(step, range(1, num_steps + 1)), Ended()])


def warnings_in(state):
    """They are the same in the result, the terminal and the page."""
    warnings = result_of(state)["warnings"]
    for warning in warnings:
        assert warning["detail"] in summary(state) and warning["detail"] in "".join(
            view_of(state, Liveness(True), Path())["warnings"]
        )
    return [warning["kind"] for warning in warnings]


@pytest.mark.parametrize(
    ("both", "suspect", "is_warned", "is_one_device"),
    [
        (ONE_MACHINE | {"device": CPU}, {}, True, True),
        (ONE_MACHINE | {"device": CPU}, {"system": System(name="pod-2", boot_id="b007")}, True, True),
        (ONE_MACHINE | {"device": CPU, "host": "a"}, {"system": System(name="pod-1", boot_id="0the7")}, False, False),
        (ONE_MACHINE, {}, True, False),
        ({"device": GPU}, {}, True, True),
        ({"device": CPU, "host": "a"}, {}, False, False),  # A released folder does not say.
    ],
)
def test_sides_that_share_hardware_pass_with_a_warning(both, suspect, is_warned, is_one_device):
    state = finished(changed(changed(handshake(), **both), SUSPECT, **suspect))
    assert judge(state).exit_code == 0 and warnings_in(state) == ["same-device"] * is_warned
    assert ("on the same device" in headline(state)) == is_one_device


@pytest.mark.parametrize(
    ("job", "said"),
    [
        (Job(steps=5000), "10 of the 5,000 steps"),
        (Job(preset="soak", duration="1h"), "10.0 s (10 steps) of the 1h"),
        (Job(steps=10, duration="1h"), None),
        (Job(steps=5000, duration="10s"), None),
        (Job(max_steps=5000), None),
        (Job(max_steps=10, duration="1h"), None),
        (Job(), None),
    ],
)
def test_a_script_that_ends_before_what_was_asked_for_does_not_pass(job, said):
    judgement = judge(finished(changed(handshake(job), workload=WorkloadKind.SCRIPT)))
    assert (judgement.exit_code, (said or "No fault seen") in judgement.reason) == (13 if said else 0, True)


@pytest.mark.parametrize(("peer", "kinds"), [("passed", ["side-failed"]), (None, ["side-failed"]), ("failed", [])])
def test_a_crash_of_one_side_is_not_forgotten_after_a_restart(peer, kinds):
    crash = Failed(failure="killed", role=SUSPECT, rank=1, detail="was killed by SIGSEGV", peer=peer)
    state = RunState.of([*handshake(), step(1), crash, Ended(cut_short="it crashed"), Resumed(), step(2), Ended()])
    assert judge(state).verdict == "match" and warnings_in(state) == kinds


@pytest.mark.parametrize(("failure", "exit_code"), [("workload", 14), ("killed", 13)])
@pytest.mark.parametrize(("role", "host"), [(SUSPECT, "flagged"), (REFERENCE, "good")])
def test_a_side_that_alone_crashes_is_pointed_to_its_hardware_logs(failure, exit_code, role, host):
    def after(peer):
        return RunState.of([*handshake(), step(1), Failed(failure=failure, role=role, detail="died", peer=peer)])

    assert judge(after("passed")).exit_code == exit_code and f" {host}: " in headline(after("passed"))
    assert f"the {role} alone failed; read its hardware logs" in headline(after("passed"))
    assert "alone" not in summary(after("unfinished")) and "hardware" not in summary(after("failed"))


@given(st.data())
def test_no_loss_of_events_turns_a_counted_mismatch_into_a_match(data):
    start, *joined = handshake()
    traces = [Detected(mismatch=mismatch(2)), mismatch(2), *attempts(2, "aa", "ba"), step(2, mismatched=COMPARED)]
    events, kept = [*joined, step(1), *traces, step(3)], data.draw(st.sampled_from(traces))
    left = [event for event in events if event is kept or data.draw(st.booleans())]
    state = RunState.of([start, *left, Ended()])
    assert judge(state).exit_code in (10, 11) and summary(state)


def test_a_mismatch_counts_once_with_or_without_its_measurement():
    detected = [*handshake(), step(1), Detected(mismatch=mismatch(2))]
    measured = [*detected, mismatch(2, difference={"dtype": "float32", "size": 9, "elements": 3})]
    results = [result_of(RunState.of(events)) for events in (detected, measured)]
    assert [result["mismatched"] for result in results] == [{"tensors": 1, "elements": n} for n in (0, 3)]
    assert [result["first_divergence"]["rank"] for result in results] == [1, 1]


def test_the_bound_counts_only_steps_that_were_compared():
    state = RunState.of([*handshake(), *map(step, range(995, 1001)), Ended()])
    assert "of 6 steps" in judge(state).reason and "0.5 a step" in judge(state).reason and state.training.steps == 1000


def test_a_recording_is_headed_as_one():
    state = RunState.of([Started(job=Job(), kind=RunKind.RECORD), Ended()])
    assert "recorded a trace" in headline(state) and judge(state).exit_code == 0


@pytest.mark.parametrize(("outcome", "exit_code"), [("corruption", 0), ("repeated", 0), ("unresolved", 10)])
def test_guarded_training_fails_if_a_step_could_not_be_put_right(outcome, exit_code):
    events = [Started(job=Job(), kind=RunKind.TRAIN), Alarm(step=1, guard="abft", outcome=outcome), Ended()]
    assert judge(state := RunState.of(events)).exit_code == exit_code and summary(state)
