"""The rules of evidence for an isolated operator, at the level of events."""

from math import comb

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pairing.attribution.attributions import Attribution, Float64Check, IsolatedOperator, Stage, Tries
from pairing.attribution.operator_tests import ErrorRate, chance_of
from pairing.compare.mismatch import Difference
from pairing.pair.verdict.evidence import Voted
from pairing.probe.keys import WorkloadKind
from pairing.store.events import Ended
from pairing.store.state import RunState
from pairing.verdict.rules import judge
from tests.support.events import REFERENCE, SUSPECT, attempts, changed, handshake, mismatch, same_operators, step

RIGHT, WRONG = 1, 2


def gpu(role, number=1, wrong=0, runs=2000, **more):
    """Rank 1 computes on GPU 1."""
    counts = tuple((digest, n) for digest, n in ((RIGHT, runs - wrong), (WRONG, wrong)) if n)
    device = f"GPU-{'good' if role is REFERENCE else 'flagged'}-{number}"
    return Tries(**{"role": role, "device": device, "is_own": number == 1, "runs": runs, "counts": counts} | more)


def core(role, number, wrong=0, **more):
    return gpu(role, wrong=wrong, **{"device": "CPU", "core": number, "is_own": True} | more)


def float64(beyond_on, norms=(1.0, 1.0)):
    beyond = {role: int(role in beyond_on) for role in (REFERENCE, SUSPECT)}
    return {role: Float64Check(beyond=beyond, norm=norm) for role, norm in zip(beyond, norms, strict=True)}


def verdict(*tries, before=(), start=None, **found):
    operator = IsolatedOperator(name="aten.mm.default", rank=1, dtype="float32", shapes=[(2, 2)])
    done = Attribution(
        number=1, mismatch=mismatch(1), ranks=(1,), stage=Stage.DONE, operator=operator, tries=tries, **found
    )
    return judge(RunState.of([*(start or handshake()), mismatch(1), *before, done, step(1), Ended()]))


def accused(*tries, **more):
    culprit = verdict(*tries, **more).culprit
    return culprit and (culprit.role, *sorted(each.kind for each in culprit.evidence))


ALWAYS = (gpu(REFERENCE), gpu(SUSPECT, wrong=2000))
OTHER_KERNELS = {"kernels": {REFERENCE: ("gemm_a",), SUSPECT: ("gemm_b",)}}
REPLAY = {"before": attempts(1, "aa", "ba")}


@pytest.mark.parametrize(
    ("tries", "found", "expected"),
    [
        ((gpu(REFERENCE), gpu(SUSPECT, wrong=21)), {}, (SUSPECT, "repetition")),
        ((gpu(REFERENCE, wrong=1900), gpu(SUSPECT)), {}, (REFERENCE, "repetition")),
        ((gpu(REFERENCE), gpu(SUSPECT, wrong=20)), {}, None),
        ((gpu(REFERENCE, runs=10), gpu(SUSPECT, wrong=500)), {}, None),
        ((gpu(REFERENCE, wrong=1), gpu(SUSPECT, wrong=1000)), {"float64": float64([SUSPECT])}, None),
        ((gpu(REFERENCE), gpu(SUSPECT, wrong=1000)), OTHER_KERNELS, None),
        (
            (gpu(REFERENCE), gpu(SUSPECT, wrong=1000)),
            {"kernels": {REFERENCE: (), SUSPECT: ("gemm",)}},
            (SUSPECT, "repetition"),
        ),
        (ALWAYS, {}, None),
        (ALWAYS, {"float64": float64([REFERENCE])}, (REFERENCE, "float64")),
        (ALWAYS, {"float64": float64([SUSPECT])} | OTHER_KERNELS, (SUSPECT, "float64")),
        (ALWAYS, {"float64": float64([SUSPECT, REFERENCE])}, None),
        (ALWAYS, {"float64": float64([SUSPECT], norms=(1.0, 1.001))}, None),
        (ALWAYS, {"shuffles": {SUSPECT: 3}}, (SUSPECT, "shuffle")),
        (ALWAYS, {"shuffles": {SUSPECT: 3, REFERENCE: 1}}, None),
        (ALWAYS, {"shuffles": {SUSPECT: 3}, "float64": float64([REFERENCE])}, None),
        (ALWAYS, {"shuffles": {SUSPECT: 3}, "start": changed(handshake(), SUSPECT, environment={"torch": "3"})}, None),
        # Votes.
        ((*ALWAYS, gpu(SUSPECT, 0)), {}, (SUSPECT, "other-devices")),
        ((*ALWAYS, gpu(REFERENCE, 0)), {}, (SUSPECT, "other-devices")),
        ((*ALWAYS, gpu(REFERENCE, 0)), OTHER_KERNELS, None),
        ((*ALWAYS, gpu(REFERENCE, 0), gpu(SUSPECT, 0, wrong=2000)), {}, None),
        ((*ALWAYS, gpu(SUSPECT, 0)), {"float64": float64([REFERENCE])}, (REFERENCE, "float64")),
        ((*ALWAYS, gpu(SUSPECT, 0)), {"before": [Voted(against=REFERENCE)]}, None),
        ((core(REFERENCE, 0), core(REFERENCE, 1), core(SUSPECT, 0, wrong=2000)), {}, None),
        # What becomes of a replay that singled out the suspect.
        ((gpu(REFERENCE), gpu(SUSPECT)), REPLAY, (SUSPECT, "replay")),
        ((gpu(REFERENCE), gpu(SUSPECT, wrong=3)), REPLAY, (SUSPECT, "replay")),
        ((gpu(REFERENCE, wrong=3), gpu(SUSPECT)), REPLAY, None),
        ((gpu(REFERENCE, wrong=3), gpu(SUSPECT, wrong=3)), REPLAY, None),
        ((core(REFERENCE, 0), core(SUSPECT, 0), core(SUSPECT, None, wrong=900, threads=8)), REPLAY, None),
        ((), REPLAY | {"obstacle": "put_ has no deterministic algorithm", "points_to_software": True}, None),
    ],
)
def test_a_test_on_the_operator_singles_out_a_side_or_abstains(tries, found, expected):
    assert accused(*tries, **found) == expected


@pytest.mark.parametrize(("wrong", "named"), [((0, 500), 1), ((500, 500), None), ((0, 3), None)])
def test_a_core_is_named_only_if_it_alone_errs_beyond_chance(wrong, named):
    tries = [core(REFERENCE, 0), *(core(SUSPECT, number, each) for number, each in enumerate(wrong))]
    culprit = verdict(*tries, float64=float64([SUSPECT])).culprit
    assert (culprit.role, culprit.rank, culprit.core, culprit.seen_once) == (SUSPECT, 1, named, False)


@given(st.lists(st.tuples(st.sampled_from([0, 0, 1, 30, 2000]), st.booleans()), min_size=1, max_size=3), st.data())
def test_sides_that_did_the_same_are_never_accused_and_swapping_them_swaps_the_verdict(devices, data):
    def tries(role, devices):
        return [
            core(role, number, wrong, is_own=is_own or not number) for number, (wrong, is_own) in enumerate(devices)
        ]

    assert accused(*tries(REFERENCE, devices), *tries(SUSPECT, devices)) is None
    others = [(data.draw(st.sampled_from([0, 30, 2000])), is_own) for _, is_own in devices]
    one, other = (accused(*tries(role, devices), *tries(role.peer, others)) for role in (REFERENCE, SUSPECT))
    assert one == (other and (other[0].peer, *other[1:]))


@pytest.mark.parametrize(("elements", "severity", "convicts"), [(1, 1e-7, True), (900, 0.5, True), (900, 1e-7, False)])
def test_a_scripts_first_launch_may_have_rounded_otherwise(elements, severity, convicts):
    difference = Difference(dtype="float32", size=1000, elements=elements, severity=severity)
    events = [*changed(handshake(), workload=WorkloadKind.SCRIPT), mismatch(1, difference=difference), step(1)]
    judgement = judge(RunState.of([*events, *same_operators(), *attempts(1, "aaa", "baa"), Ended()]))
    assert bool(judgement.culprit) == convicts and ("rounding" in judgement.reason) != convicts


@given(st.integers(1, 300), st.integers(0, 300), st.data())
def test_the_chance_is_that_of_fishers_exact_test(runs, clean_runs, data):
    errors = data.draw(st.integers(0, runs))
    assert chance_of(errors, runs, clean_runs) == pytest.approx(comb(runs, errors) / comb(runs + clean_runs, errors))


@given(st.integers(1, 10**6), st.data())
def test_the_ends_of_the_interval_are_the_rates_that_a_score_test_just_accepts(runs, data):
    wrong = data.draw(st.integers(0, runs))
    low, high = ErrorRate(runs, wrong).interval
    assert 0 <= low <= wrong / runs <= high <= 1
    for rate in {low, high} - {wrong / runs}:
        assert abs(wrong - rate * runs) == pytest.approx(1.96 * (runs * rate * (1 - rate)) ** 0.5, rel=1e-4)


def test_a_difference_that_no_test_settles_does_not_move_the_blame_to_its_rank():
    culprit = verdict(*ALWAYS, before=attempts(1, "aa", "ba", ranks=(0,))).culprit
    assert (culprit.rank, culprit.attribution, culprit.seen_once) == (0, None, True)
