from pairing.builtin.job_workload import StateChecked
from pairing.compare.criterion import EXACT
from pairing.config.job import Job
from pairing.pair.coordinator.decisions import StepStatus, decide, order_inspection
from pairing.pair.coordinator.reports import check_checksums
from pairing.pair.coordinator.router import PeerId
from pairing.pair.protocol import pairing_pb2 as pb
from pairing.store.state import RunState
from tests.support.events import REFERENCE, SUSPECT, handshake, mismatch, replay, step


def test_a_suspect_that_hides_a_mismatch_is_caught_by_its_checksum():
    reports = {PeerId(role, rank): pb.Report(step=3, checksum=7) for role in (REFERENCE, SUSPECT) for rank in (0, 1)}
    assert not list(check_checksums(reports, EXACT))
    reports[PeerId(SUSPECT, 1)].checksum = 8
    assert [(found.step, found.rank) for found in check_checksums(reports, EXACT)] == [(3, 1)]


def decision(job, events, number, elapsed=0, can_afford_drift=False, differs=True):
    status = StepStatus(number, 1.0, elapsed, differs, can_afford_drift=can_afford_drift)
    return decide(RunState.of([*handshake(job), *events]), status)[0]


def test_a_step_is_replayed_once_up_to_its_first_mismatch_and_replays_are_bounded():
    events = [mismatch(1, 0, ordinal=9), mismatch(1, 1, ordinal=4)]
    assert decision(Job(), events, 1) == pb.Decision(
        action="REPLAY", step=1, reference={0: 4, 1: 4}, suspect={0: 4, 1: 4}
    )
    assert decision(Job(), events, 1, differs=False).action == pb.Decision.GO
    events += replay(1, suspect=[1])
    assert decision(Job(), events, 1).action == pb.Decision.GO
    events += [step(1), mismatch(2)]
    assert decision(Job(max_replays=2), events, 2).action == pb.Decision.REPLAY
    assert decision(Job(max_replays=1), events, 2).action == pb.Decision.GO


def test_a_duration_alone_lifts_the_default_step_count():
    assert decision(Job(), [], 20).last and not decision(Job(duration="1m"), [], 20, elapsed=59).last
    assert decision(Job(duration="1m"), [], 7, elapsed=60).last


def test_drift_is_measured_when_due_or_affordable_and_at_the_end():
    def measured(job, **more):
        return [number for number in range(1, 8) if decision(job, [], number, **more).measure_drift]

    assert measured(Job(mode="drift", steps=7, drift_every=3), can_afford_drift=True) == [3, 6, 7]
    assert measured(Job(mode="drift", steps=7)) == [1, 2, 3, 4, 5, 6, 7]
    assert measured(Job(mode="drift", steps=60)) == [3, 6] and not measured(Job(mode="drift", duration="1h"))
    assert measured(Job(mode="drift", steps=7), can_afford_drift=True) == list(range(1, 8))


def test_state_is_checked_with_each_replay_and_a_bounded_number_of_times_besides():
    def is_checked(events, number, max_replays=1, differs=True):
        state = RunState.of([*handshake(Job(max_replays=max_replays)), *events])
        return bool(order_inspection(state, number, differs=differs))

    events = [mismatch(1, phase="update"), step(1)]
    assert (
        is_checked(events, 2) and not is_checked(events, 2, max_replays=0) and not is_checked(events, 2, differs=False)
    )
    events += [StateChecked(step=2, role=REFERENCE), mismatch(2, phase="update"), step(2)]
    assert not is_checked(events, 3) and is_checked([*events, mismatch(3)], 3)


def test_a_tensor_that_could_not_be_fetched_is_replayed_and_then_ends_the_run():
    events = [mismatch(1, fetch_failed=True)]
    assert decision(Job(), events, 1).action == pb.Decision.REPLAY
    assert decision(Job(), [*events, *replay(1)], 1).action == pb.Decision.STOP
