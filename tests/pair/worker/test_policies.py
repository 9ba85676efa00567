"""A suspect skips alignment while the sides are level. That must change nothing in what it reports."""

from collections import Counter

import torch
from hypothesis import given
from hypothesis import strategies as st

from pairing.compare.alignment import align
from pairing.compare.tallies import Tallies
from pairing.config.comparison import Comparison, Mode
from pairing.pair.protocol import pairing_pb2 as pb
from pairing.pair.protocol.wire import add_tallies
from pairing.pair.worker.exchange import Exchange
from pairing.pair.worker.policies import Reference, Suspect, policy_for
from pairing.probe.digest import Digests
from pairing.probe.keys import CallKind, Context, Phase, ProbeKey

CALLS = st.tuples(
    st.sampled_from([Phase.FORWARD, Phase.BACKWARD]),
    st.sampled_from("ab"),
    st.sampled_from(list(CallKind)),
    st.integers(0, 1),
)
# Mostly a call that both sides make alike, so that the sides fall out of step and into it again.
ROWS = st.one_of(*[CALLS.map(lambda call: (call, call))] * 2, st.tuples(st.none() | CALLS, st.none() | CALLS))


def play(side, calls, resolves):
    seen = Counter()
    for number, (phase, site, call, value) in enumerate(filter(None, calls)):
        side.add(ProbeKey(1, 0, phase, site, seen[phase, site], 0), torch.tensor([float(value)]), Context(call))
        seen[phase, site] += 1
        if number in resolves:
            side.resolve(1)
    side.resolve(1)
    side.end_stage(report := pb.Report(step=1))
    return report


def in_any_order(report):
    return {field.name: sorted(map(str, value)) for field, value in report.ListFields() if field.name != "step"}


@given(st.lists(ROWS, max_size=14), st.sets(st.integers(0, 14)))
def test_a_suspect_reports_what_the_alignment_of_both_streams_gives(rows, resolves):
    ours = Exchange(lambda message: theirs.deliver(message), 1 << 20, 0, None)
    theirs = Exchange(ours.deliver, 1 << 20, 0, None)
    policy, right, seen = policy_for(Comparison(mode=Mode.DRIFT)), [], []
    play(Reference(policy, right.extend, Digests(), theirs.publisher), [row[0] for row in rows], resolves)
    suspect = Suspect(policy, seen.extend, Digests(), ours.subscriber, lambda _: None)
    reported = play(suspect, [row[1] for row in rows], resolves)

    tallies = Tallies(0, policy.criterion)
    for pair in align(right, seen):
        tallies.count(pair)
    add_tallies(expected := pb.Report(), tallies)
    assert in_any_order(reported) == in_any_order(expected)
