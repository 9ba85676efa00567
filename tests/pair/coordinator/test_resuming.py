from pairing.pair.coordinator.resuming import ResumedRun, resume
from pairing.store.events import Checkpointed, Detected
from pairing.store.folder import RunFolder
from tests.support.events import handshake, mismatch, step


def test_a_resumed_run_stores_nothing_twice_and_measures_what_was_only_detected(tmp_path):
    start, folder = handshake(), RunFolder.create(tmp_path)
    measured, unmeasured = mismatch(2), mismatch(2, ordinal=9)
    for event in [*start, step(1), Checkpointed(step=1, digests={}), measured, Detected(mismatch=unmeasured)]:
        folder.append(event)
    resumed = ResumedRun(resume(tmp_path, start[0]))
    again = [Detected(mismatch=measured), measured, Detected(mismatch=unmeasured), unmeasured]
    assert list(map(resumed.is_new, again)) == [False, False, False, True]
