import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pairing.probe.keys import WorkloadKind
from pairing.report.result import result_of
from pairing.report.summary import summary
from pairing.store.events import Ended, Failed, Finished
from pairing.store.state import RunState
from pairing.store.training import is_spike
from pairing.verdict.rules import judge
from tests.support.events import REFERENCE, SUSPECT, handshake, mismatch, replay, step

END, CUT = Ended(), Ended(cut_short="stopped by SIGINT")
SAME, OTHER_TORCH = handshake(), handshake(environment={"torch": "2.9"})
OTHER_DATA = handshake(identity={"data": "f00"})
DIGESTS_DIFFER = [Finished(role=REFERENCE, final_digest="a"), Finished(role=SUSPECT, final_digest="b")]


def failed(how):
    return Failed(failure=how, role=SUSPECT, rank=1, detail="went wrong")


TABLE = {
    "clean": ([*SAME, step(1), END], 0, "No fault seen"),
    "other environment, same bits": ([*OTHER_TORCH, step(1), END], 0, "No fault seen"),
    "other data": ([*OTHER_DATA, CUT], 12, "differ in data"),
    "suspect fails to repeat": ([*SAME, mismatch(1), *replay(1, suspect=[1]), CUT], 11, "the suspect failed"),
    "reference fails to repeat": ([*SAME, mismatch(1), *replay(1, [1]), CUT], 11, "does not accuse the suspect"),
    "both repeat": ([*SAME, mismatch(1), *replay(1), step(1), END], 10, "both repeat"),
    "neither repeats": ([*SAME, mismatch(1), *replay(1, [0], [1]), END], 10, "not deterministic"),
    "each fails once": ([*SAME, mismatch(1), *replay(1, [], [1]), *replay(2, [0]), END], 10, "nobody is accused"),
    "a script in another environment fails to repeat": (
        [
            *handshake(workload=WorkloadKind.SCRIPT, environment={"threads": "8"}),
            mismatch(2),
            *replay(2, suspect=[1]),
            END,
        ],
        10,
        "threads",
    ),
    "half a replay": ([*SAME, mismatch(1), replay(1, [1])[0]], 10, "not replayed"),
    "other environment, early": ([*OTHER_TORCH, mismatch(1), *replay(1), END], 12, "torch (unset against 2.9)"),
    "other environment, late": ([*OTHER_TORCH, step(1), mismatch(2), *replay(2), END], 10, "also differ in torch"),
    "mismatch, then a crash": ([*SAME, mismatch(1), failed("workload"), CUT], 10, "step 1, rank 1"),
    "only the final digests differ": ([*SAME, step(1), *DIGESTS_DIFFER, END], 10, "final parameters"),
    "crash": ([*SAME, step(1), failed("workload"), CUT], 14, "rank 1 on flagged, GPU-flagged-1"),
    "loss not finite": ([*SAME, step(1, math.nan), CUT], 14, "not finite"),
    "killed": ([*SAME, step(1), failed("killed"), CUT], 13, "went wrong"),
    "interrupted": ([*SAME, step(1), CUT], 13, "SIGINT"),
    "no end": ([*SAME, step(1)], 13, "has not ended"),
    "nothing compared": ([*SAME, step(1, compared=()), END], 13, "Nothing was compared"),
}


@pytest.mark.parametrize("case", TABLE)
def test_verdict_table(case):
    events, exit_code, said = TABLE[case]
    judgement = judge(RunState.of(events))
    assert (judgement.exit_code, said in judgement.reason) == (exit_code, True), judgement.reason


@given(st.sampled_from(list(TABLE)), st.data())
def test_no_unfinished_run_passes(case, data):
    events = [event for event in TABLE[case][0] if event is not END]
    assert judge(RunState.of(events[: data.draw(st.integers(1, len(events)))])).exit_code != 0


@given(st.permutations([mismatch(2, 0, 9), mismatch(2, 1, 4, "head"), mismatch(2, 1, 9), mismatch(3, 0, 0)]))
def test_the_first_divergence_does_not_depend_on_arrival(mismatches):
    first = result_of(RunState.of([*SAME, *mismatches, step(2), END]))["first_divergence"]
    assert (first["step"], first["rank"], first["site"]) == (2, 1, "head")


def test_ranks_that_differ_together_are_not_blamed():
    result = result_of(RunState.of([*SAME, mismatch(1, 0), mismatch(1, 1), *replay(1, suspect=[0, 1]), END]))
    assert result["first_divergence"]["rank"] is None
    assert [result["culprit"][name] for name in ("host", "rank", "device")] == ["flagged", None, None]


def test_a_match_names_the_host_the_bound_and_the_untested_devices():
    text = summary(RunState.of([*SAME, *map(step, range(1, 101)), END]))
    assert text.startswith("MATCH flagged: no fault seen") and "healthy" not in text
    assert "0.03 a step" in text and text.splitlines()[-1].split() == ["not", "tested", "GPU-flagged-2"]


def test_a_spike_stands_out_from_noise_and_from_a_falling_loss():
    noisy, falling = [2.0, 2.2, 1.9, 2.1, 2.0], [9.0, 7.0, 5.0, 4.0, 3.5]
    assert is_spike(4.0, noisy) and is_spike(math.nan, noisy)
    assert not is_spike(2.3, noisy) and not is_spike(4.0, falling) and not is_spike(math.nan, [*noisy, math.nan])
