"""The parts of a watch that do no I/O."""

import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pairing.attribution.attributions import Attribution, Float64Check, IsolatedOperator, Tries
from pairing.attribution.conclusions import conclude, lead_to_trust
from pairing.attribution.requests import Bounds
from pairing.cli.watch import parse_share
from pairing.compare.mismatch import Mismatch
from pairing.errors import UsageError
from pairing.probe.keys import Phase, Role
from pairing.store.events import Step
from pairing.watch import watch_run
from pairing.watch.job.budget import Budget
from pairing.watch.messages import Weights
from pairing.watch.replica_vote import ReplicaVote
from pairing.watch.watch_events import Checking, NodeChecked

VETTED, OTHER = "aten.mm.default", "aten.cumprod.default"
FAR, WITHIN = Bounds(beyond=3, far_beyond=3), Bounds(beyond=0)


def found(name, suspect, reference=None, threaded=None, beyond=None):
    """Each side's results, as how often it gave each digest."""
    sides = [(Role.SUSPECT, suspect, 1), (Role.REFERENCE, reference, 1), (Role.SUSPECT, threaded, 4)]
    tries = [
        Tries(role=role, device=role, threads=threads, is_own=True, runs=sum(counts.values()), counts=counts.items())
        for role, counts, threads in sides
        if counts
    ]
    return Attribution(
        number=1,
        mismatch=Mismatch(step=1, ordinal=0, rank=0, phase=Phase.FORWARD, site=name),
        ranks=[0],
        operator=IsolatedOperator(name=name, rank=0, dtype="float32", shapes=[]),
        tries=tries,
        float64=dict.fromkeys(Role, Float64Check(beyond=dict(zip(reversed(Role), beyond, strict=True)), norm=1))
        if beyond
        else {},
    )


@pytest.mark.parametrize(
    ("tests", "bounds", "outcome"),
    [
        (found(VETTED, {1: 900, 2: 100}), WITHIN, "faulty"),
        (found(OTHER, {1: 900, 2: 100}), None, "undecided"),
        (found(OTHER, {1: 900, 2: 100}, {1: 1000}), None, "faulty"),
        (found(OTHER, {1: 900, 2: 100}, {1: 900, 3: 100}), None, "software"),
        (found(VETTED, {1: 900, 2: 100}, {1: 900, 3: 100}), WITHIN, "diverged"),
        (found(VETTED, {1: 1000}), FAR, "diverged"),
        (found(VETTED, {1: 1000}), Bounds(beyond=2), "not-reproduced"),
        (found(OTHER, {1: 1000}), FAR, "not-reproduced"),
        (found(VETTED, {1: 1000}, {1: 1000}), FAR, "diverged"),
        (found(VETTED, {1: 1000}, {2: 1000}, beyond=(5, 0)), None, "faulty"),
        (found(VETTED, {1: 1000}, {2: 1000}, beyond=(0, 0)), WITHIN, "undecided"),
        (found(OTHER, {1: 900, 2: 100}, {1: 1000}, beyond=(5, 5)), None, "undecided"),
        (found(VETTED, {1: 1000}, threaded={1: 500, 2: 500}), WITHIN, "software"),
    ],
)
def test_with_no_witness_only_a_vetted_operator_counts(tests, bounds, outcome):
    conclusion = conclude(tests, bounds)
    assert (conclusion.outcome, conclusion.culprit) == (outcome, Role.SUSPECT if outcome == "faulty" else None)


@given(st.integers(1, 999))
def test_a_lead_makes_a_wrong_winner_less_likely_than_one_in_a_billion_or_there_is_none(wrong):
    lead = lead_to_trust(found(VETTED, {1: 1000 - wrong, 2: wrong}, {1: 1000}), Role.SUSPECT, None)
    assert (wrong / (1000 - wrong)) ** lead < 1e-9 if lead else wrong > 380


def test_the_usual_result_is_not_trusted_if_float64_contradicts_it():
    assert not lead_to_trust(found(VETTED, {1: 900, 2: 100}), Role.SUSPECT, FAR)


@settings(max_examples=20)
@given(st.sampled_from([0.002, 0.01, 0.1, 1]), st.floats(0.003, 5), st.floats(0.001, 0.05), st.integers(0, 9))
def test_the_cost_follows_the_budget_and_ranks_check_in_the_same_steps(share, step_seconds, check_share, seed):
    def simulate(rng):
        budget, bursts, check = Budget(share), set(), check_share * step_seconds
        for step in range(3, 20_000):
            spent = 0
            while budget.is_due(step) and spent < budget.credit:
                spent += check * rng.uniform(0.5, 1.5)
                bursts.add(step)
            budget.note_step(step_seconds + spent, spent, 0)
            budget.fit_bursts_to(1.5 * check)
            if step * step_seconds * share > 2 and len(bursts) > 60:
                break
        return budget.own_seconds / budget.job_seconds, bursts

    (cost, ours), (_, theirs) = (simulate(random.Random(seed + rank)) for rank in range(2))
    assert share / 2 < cost < 2 * share and len(ours & theirs) > 0.6 * len(ours)


@pytest.mark.parametrize(
    ("digests", "odd"), [("aaa", []), ("aba", [1]), ("ab", [0, 1]), ("aabc", [0, 1, 2, 3]), ("a", None)]
)
def test_replicas_outside_the_majority_are_odd(digests, odd):
    vote = ReplicaVote()
    for rank, digest in enumerate(digests):
        vote.add(
            0,
            Weights(event="weights", step=4, source=None, excuse="", rank=rank, digests=[("w", 1, 5, ord(digest))]),
            0,
        )
    assert not list(vote.close(1))
    assert [[rank for _, rank in each.odd] for each in vote.close(math.inf)] == ([] if odd is None else [odd])


def test_a_nodes_day_of_totals_takes_under_10_mb():
    counts, seconds = dict.fromkeys(("repeat", "reroute", "recompute", "replicas"), 10**10), 1e6 / 7
    work = Checking(runs=counts, wrong=counts, **{name: seconds for name in Checking.model_fields if "seconds" in name})
    unseen = ["aten._scaled_dot_product_efficient_attention_backward.default (it may vary on a healthy GPU)"] * 8
    lines = NodeChecked(host="n" * 64, steps=10**8, is_active=True, work=work, unseen=unseen), Step(step=10**8)
    assert sum(len(each.model_dump_json()) for each in lines) * 86400 / watch_run._LONGEST_INTERVAL < 9e6


@pytest.mark.parametrize(("text", "share"), [("1%", 0.01), (" 0,5 % ", 0.005), (".5%", 0.005), ("100%", 1)])
def test_a_budget_as_it_is_typed(text, share):
    assert parse_share(text) == share


@pytest.mark.parametrize("text", ["1", "0.01", "0%", "-1%", "101%", "nan%", "", "9" * 999 + "%"])
def test_any_other_budget_is_refused(text):
    with pytest.raises(UsageError, match="such as 1%"):
        parse_share(text)


def test_only_the_first_burst_may_overspend_without_a_debt():
    budget = Budget(0.01)
    budget.note_step(1.01, checking=1, idling=0)
    budget.note_step(0.01, checking=0, idling=0)
    assert budget.is_due(4)
    budget.note_step(1.01, checking=1, idling=0)
    assert not budget.is_due(5) and budget.own_seconds == 2
