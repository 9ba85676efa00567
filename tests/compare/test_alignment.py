import os
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pairing.api import check
from pairing.compare.alignment import align
from pairing.compare.mismatch import first_divergence
from pairing.probe.keys import CallKind, Context, Phase, Probe, ProbeKey
from tests.support.events import mismatch
from tests.support.scripts import HARMLESS, train_net

NAMES = st.tuples(st.sampled_from("abc"), st.sampled_from(list(CallKind)))
BACKWARD = Probe(ProbeKey(1, 0, Phase.BACKWARD, "z", 0, 0), 99, 1, 1, 0)


def probes(names, trains=True):
    """The nth of each name has the digest n."""
    return [
        Probe(
            ProbeKey(1, 0, Phase.FORWARD, site, 0, 0), ordinal, 1, 1, names[:ordinal].count((site, call)), Context(call)
        )
        for ordinal, (site, call) in enumerate(names)
    ] + [BACKWARD] * trains


@given(st.lists(NAMES, max_size=12), st.lists(NAMES, max_size=12), st.booleans())
def test_probes_pair_by_key_and_only_evaluations_and_recomputations_of_training_are_excused(ours, theirs, trains):
    pairs = list(align(probes(ours, trains), probes(theirs, trains)))
    alone = (Counter(ours) - Counter(theirs)) + (Counter(theirs) - Counter(ours))
    excused = Counter({name: number for name, number in alone.items() if trains and name[1] is not CallKind.TRAINING})

    def names_of(is_wanted):
        return Counter((pair.probe.key.site, pair.probe.context.call) for pair in pairs if is_wanted(pair))

    assert (names_of(lambda pair: pair.is_excused), names_of(lambda pair: pair.differs)) == (excused, alone - excused)
    assert len(pairs) == (Counter(ours) | Counter(theirs)).total() + trains


@pytest.mark.parametrize(
    ("reference", "suspect", "first"),
    [("axbc", "aBc", "x"), ("abxc", "aBc", "b"), ("abc", "axBc", "x"), ("abcxy", "abc", "x")],
)
def test_a_probe_that_one_side_lacks_counts_where_it_would_have_come(reference, suspect, first):
    def stream(letters):
        return [
            Probe(ProbeKey(1, 0, Phase.FORWARD, each.lower(), 0, 0), n, 1, 1, ord(each))
            for n, each in enumerate(letters)
        ]

    found = first_divergence(pair.mismatch() for pair in align(stream(reference), stream(suspect)) if pair.differs)
    assert found.mismatch.site == first


CAUSE = mismatch(2, rank=1, ordinal=40, inputs_equal=True)
VICTIMS = [
    mismatch(2, rank=2, ordinal=0, phase="input", is_received=True),
    mismatch(2, rank=2, ordinal=1, inputs_equal=True),
    mismatch(2, rank=3, ordinal=1, inputs_equal=False),
    mismatch(2, rank=0, ordinal=9, phase="backward", is_received=True),
    mismatch(2, rank=4, ordinal=40, phase="reduced", is_received=True),
]


@given(st.permutations([CAUSE, *VICTIMS, mismatch(3, rank=5, ordinal=0)]))
def test_the_first_divergence_is_the_cause_and_none_of_its_victims(mismatches):
    assert first_divergence(mismatches).mismatches == (CAUSE,)
    assert first_divergence(each for each in mismatches if each is not CAUSE).mismatch == VICTIMS[2]
    assert first_divergence(each for each in mismatches if each.is_received).mismatch == VICTIMS[0]


@pytest.mark.parametrize("change", HARMLESS)
@pytest.mark.parametrize("run", ["1", "2"])
def test_a_check_passes_a_harmless_change_and_finds_the_fault_behind_it(change, run):
    def script(slips):
        def train():
            train_net(
                *[change] * (os.environ["PAIRING_RUN"] == run),
                *["short batch"] * (slips and os.environ["PAIRING_RUN"] == "2"),
            )

        return train

    healthy, flawed = check(script(slips=False)), check(script(slips=True), diagnose=False)
    assert healthy and [each["kind"] for each in healthy.result["warnings"]] == ["unmatched-probes"] * (
        change != "parameter order"
    )
    first = flawed.result["first_divergence"]
    assert (first["step"], first["phase"], first["occurrence"]) == (2, "input", (change, run) == ("evaluation", "2"))
