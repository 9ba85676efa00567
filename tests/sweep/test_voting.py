from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from pairing.sweep.voting import Vote


@given(st.lists(st.lists(st.integers(0, 2), max_size=5), min_size=1, max_size=6), st.randoms(use_true_random=False))
def test_the_order_of_arrival_changes_no_dissent(digests, rng):
    turns = [node for node, own in enumerate(digests) for _ in range(len(own) + 2)]
    rng.shuffle(turns)
    vote, to_come, found = Vote(), set(range(len(digests))), []
    for node in turns:
        if node in to_come:
            vote.join(node), to_come.remove(node)
        elif (done := vote.rounds_done[node]) < len(digests[node]):
            found += vote.cast(node, digests[node][done])
        else:
            vote.leave(node)
        found += vote.close_rounds(len(to_come))

    expected = set()
    for place in range(max(map(len, digests))):
        given_now = {node: own[place] for node, own in enumerate(digests) if place < len(own)}
        (leader, most), (_, second), *_ = [*Counter(given_now.values()).most_common(), (None, 0)]
        majority = leader if most > second else None
        expected |= {(node, place + 1, majority) for node, digest in given_now.items() if digest != majority}
    assert sorted((each.node, each.round) for each in found) == sorted(each[:2] for each in expected)
    assert {(each.node, each.round, each.majority) for each in found} == expected
    second_longest = [0, *sorted(map(len, digests))][-2]
    assert [vote.rounds_compared(node) for node in range(len(digests))] == [
        min(len(own), second_longest) for own in digests
    ]


def test_a_round_closes_without_a_straggler_once_it_cannot_change_the_majority():
    vote = Vote()
    for node in range(5):
        vote.join(node)
    for node, digest in enumerate([7, 7, 8]):
        assert not [*vote.cast(node, digest), *vote.close_rounds(0)]
    assert [(each.node, each.majority) for each in (*vote.cast(3, 7), *vote.close_rounds(0))] == [(2, 7)]


def test_a_trace_is_the_majority_and_repeats():
    (vote := Vote(trace=[1, 2])).join(0)
    assert [each.round for digest in (1, 2, 1, 9, 1) for each in vote.cast(0, digest)] == [4]
