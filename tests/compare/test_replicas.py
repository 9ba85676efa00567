import pytest
from hypothesis import given
from hypothesis import strategies as st

from pairing.compare.generator_states import describe_difference
from pairing.compare.recorded_state import Item, Moment
from pairing.compare.saved import unequal_saves
from pairing.compare.streams import Ending, Save, StreamWriter, read_streams
from pairing.probe.keys import Phase, Probe, ProbeKey
from pairing.script.launch.replica_check import unequal_replicas
from pairing.store.from_streams import first_processes


@pytest.mark.parametrize(
    ("declared", "gradients", "weights", "step"),
    [
        (Item.REPLICAS, ("abc", "xyz"), ("0abc", "0xyz"), 1),
        (Item.REPLICAS, ("abc", "abc"), ("0abc", "0abc"), None),
        (Item.ISOLATED, ("abc", "xyz"), ("0abc", "0xyz"), 1),
        (Item.ISOLATED, ("abc", "xyz"), ("0abc", "1xyz"), None),
        (None, ("abc", "xyz"), ("0abc", "0xyz"), None),  # Stages, shards or experts that start alike.
        (None, ("00c", "00z"), ("0abc", "0abz"), None),  # Experts that get no token at first.
        (None, ("abc", "abz"), ("0abc", "0abz"), 3),
    ],
)
def test_only_ranks_that_are_replicas_must_hold_the_same_weights(tmp_path, declared, gradients, weights, step):
    """Each letter is a digest: for each rank, of each step's gradient and weight."""
    for rank in (0, 1):
        writer = StreamWriter(tmp_path, rank, {})
        writer.add_state(1, Moment.UPDATE, {(declared, "w"): [[0, 1]]} if declared else {})
        for number, weight in enumerate(weights[rank]):
            probes = (
                {Phase.REDUCED: gradients[rank][number - 1], Phase.UPDATE: weight} if number else {Phase.INIT: weight}
            )
            for ordinal, (phase, letter) in enumerate(probes.items()):
                writer.add([Probe(ProbeKey(number, 0, phase, "w", 0, rank), ordinal, 1, 0, ord(letter))])
            writer.flush()
        writer.close(Ending())
    assert unequal_replicas(first_processes(read_streams(tmp_path))) == (step and (step, "w", (0, 1)))


@given(st.sets(st.integers(1, 9)), st.sets(st.integers(1, 9)), st.integers(1, 9))
def test_saves_on_a_timer_are_compared_only_where_both_runs_made_one(ours, theirs, wrong):
    def saves(steps, wrong=None):
        return [Save(f"at-{id(steps)}.pt", None, step, {"w": step * (step != wrong)}) for step in sorted(steps)]

    found = [(save.step, name) for save, name in unequal_saves(saves(ours), saves(theirs, wrong))]
    assert found == [(wrong, "w")] * (wrong in ours & theirs)


@pytest.mark.parametrize(
    ("theirs", "words"),
    [
        ("7:ab+12", "one draw ahead"),
        ("7:ab+1", "9 random words behind"),
        ("7:cd+10", "the same seed"),
        ("8:ab+10", "seed 7 against 8"),
        ("", "only the first"),
    ],
)
def test_how_far_two_generators_are_apart(theirs, words):
    assert words in describe_difference("7:ab+10", theirs, "first", "second")
