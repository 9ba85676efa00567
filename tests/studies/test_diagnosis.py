from hypothesis import given
from hypothesis import strategies as st

from pairing.attach.options import Pin
from pairing.determinism.diagnosis import fewest_that_suffice


@given(st.permutations(list(Pin)), st.sets(st.sampled_from(list(Pin)), min_size=1, max_size=3))
def test_the_search_finds_just_the_causes_that_are_there(candidates, causes):
    assert set(fewest_that_suffice(candidates, lambda pins: causes <= set(pins))) == causes


def test_nothing_is_confirmed_when_no_pin_helps():
    assert fewest_that_suffice(list(Pin), lambda pins: False) == []
