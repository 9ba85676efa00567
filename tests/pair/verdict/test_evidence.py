"""The rules of evidence, at the level of events."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pairing.builtin.job_workload import Corrupted, StateChecked
from pairing.config.job import Job
from pairing.hardware.inventory import System
from pairing.pair.coordinator.decisions import order_inspection
from pairing.pair.verdict.evidence import Voted
from pairing.probe.keys import Phase, Role, WorkloadKind
from pairing.report.result import result_of
from pairing.report.summary import headline, summary
from pairing.script.script_workload import Provenance
from pairing.store.events import Ended, Failed, Replayed
from pairing.store.state import RunState
from pairing.verdict.rules import judge
from tests.support.events import (
    COMPARED,
    REFERENCE,
    SUSPECT,
    attempts,
    changed,
    handshake,
    mismatch,
    same_operators,
    step,
)

JOB, SCRIPT = handshake(), changed(handshake(Job(), num_ranks=2), workload=WorkloadKind.SCRIPT)
ONE_WRONG = (COMPARED[0]._replace(tensors=1),)
WRONG_ONCE = attempts(2, "aa", "ba")


def judged(start, *events, first=None):
    first = [first or mismatch(2), *same_operators()]
    return RunState.of([*start, step(1), *first, *events, step(2, mismatched=ONE_WRONG), Ended()])


def provenance(reference=None, suspect=None, **both):
    sides = {REFERENCE: reference, SUSPECT: suspect}
    return [
        Provenance(role=role, rank=1, **{"operators": "same"} | both | (fields or {})) for role, fields in sides.items()
    ]


def checks(reference=(), suspect=()):
    return [
        StateChecked(step=2, role=REFERENCE, corrupted=reference),
        StateChecked(step=2, role=SUSPECT, corrupted=suspect),
    ]


def corrupted(part="master weight", site="layers.0.mlp.up.weight", rank=1):
    return [Corrupted(rank=rank, site=site, part=part)]


@given(st.lists(st.sampled_from("abc"), min_size=1, max_size=3), st.data())
def test_only_a_side_whose_replays_all_give_the_peers_steady_value_is_accused(reference, data):
    suspect = data.draw(st.lists(st.sampled_from("abc"), min_size=len(reference), max_size=len(reference)))
    expected = {"a": SUSPECT, "b": REFERENCE}.get("".join({*reference, *suspect}))
    culprit = judge(judged(SCRIPT, *attempts(2, ["a", *reference], ["b", *suspect]))).culprit
    assert (culprit and culprit.role) == expected


@pytest.mark.parametrize(
    ("events", "said", "unsaid"),
    [
        (attempts(2, "aaaaaa", "bcdbef"), "while the reference repeated its own 5 of 5 times", "neither"),
        (attempts(2, "aa", "bc"), "did not all give the reference's value", "neither"),
        (attempts(2, "ac", "bd"), "neither repeats itself", "repeatable"),
        (attempts(2, "aa", "bb"), "the difference is repeatable", "--trace"),
        ([], "it was not replayed", "repeat"),
        (
            [attempts(2, "aa", "bb")[0], Replayed(step=2, role=SUSPECT, times=0, failure="raised X")],
            "rerun raised X",
            "both",
        ),
        ([Failed(failure="killed", role=SUSPECT, detail="was killed by SIGSEGV")], "SIGSEGV", "not replayed"),
    ],
)
def test_a_divergence_says_only_what_was_observed_and_names_both_hosts(events, said, unsaid):
    state = judged(SCRIPT, *events)
    assert said in judge(state).reason and unsaid not in summary(state)
    assert headline(state).startswith("DIVERGED flagged and good:")


@pytest.mark.parametrize(
    ("events", "said"),
    [
        (provenance({"generators": {"G": "0:a"}}, {"generators": {"G": "1:b"}}), "G differs (seed 0 against 1)"),
        (provenance({"generators": {"G": "0:a"}}, {"generators": {"G": "0:b"}}), "an extra draw"),
        (provenance({"generators": {"G": ""}}, {"generators": {"G": ":b"}}), "only the suspect has drawn"),
        (provenance({"operands": {"weights": "a"}}, {"operands": {"weights": "b"}}), "differ in weights"),
        (provenance(has_unseen_operands=True), "labels"),
    ],
)
def test_unequal_causes_block_an_accusation_and_are_named(events, said):
    judgement = judge(judged(SCRIPT, *events, *WRONG_ONCE))
    assert (judgement.verdict, judgement.culprit) == ("diverged", None) and said in judgement.reason


@pytest.mark.parametrize(
    ("operators", "said"), [("other", "with other operators or arguments"), ("", "not known to have run the same")]
)
@pytest.mark.parametrize(("results", "side"), [(("aa", "ba"), "suspect, flagged"), (("ab", "bb"), "reference, good")])
def test_a_replay_convicts_no_script_whose_operators_are_not_known_to_be_the_same(operators, said, results, side):
    events = [*provenance(suspect={"operators": operators}), *attempts(2, *results)]
    judgement = judge(judged(SCRIPT, *events))
    assert (judgement.verdict, judgement.culprit) == ("diverged", None)
    assert said in judgement.reason and f"the odd result was on the {side}" in judgement.reason
    assert judge(judged(JOB, *events)).verdict == "faulty"


def test_what_only_one_side_recorded_is_no_difference():
    start = changed(SCRIPT, SUSPECT, software={"numpy": "2"})
    state = judged(start, *provenance({"operands": {"scipy": "1"}}, generators={"G": "0:a"}), *WRONG_ONCE)
    assert judge(state).verdict == "faulty"


@pytest.mark.parametrize("start", [JOB, SCRIPT])
@pytest.mark.parametrize("evidence", [WRONG_ONCE, [Voted(against=SUSPECT)]])
def test_an_input_or_another_environment_accuses_nobody(start, evidence):
    other_library = changed(changed(start, software={"NCCL": "2.27"}), SUSPECT, software={"NCCL": "2.28"})
    assert judge(judged(start, *evidence)).verdict == "faulty"
    assert judge(judged(start, *evidence, first=mismatch(2, phase=Phase.INPUT))).verdict == "diverged"
    assert "NCCL (2.27 against 2.28)" in judge(state := judged(other_library, *evidence)).reason
    assert judge(state).verdict == "diverged"


def test_a_scripts_initial_weights_accuse_nobody():
    assert judge(judged(SCRIPT, *WRONG_ONCE, first=mismatch(2, phase=Phase.INIT))).verdict == "diverged"


@pytest.mark.parametrize(
    ("events", "role", "evidence"),
    [
        ([*checks(suspect=corrupted()), *attempts(2, "aa", "bb")], SUSPECT, ["memory"]),
        ([*checks(corrupted()), Voted(against=SUSPECT)], REFERENCE, ["memory"]),
        ([*WRONG_ONCE, Voted(against=REFERENCE)], SUSPECT, ["replay"]),
        ([*WRONG_ONCE, Voted(against=SUSPECT)], SUSPECT, ["replay", "trace"]),
        ([*attempts(2, "aa", "bc"), Voted(against=SUSPECT)], SUSPECT, ["trace"]),
        ([*attempts(2, "ac", "bb"), Voted(against=SUSPECT)], None, []),
        ([*checks(corrupted()), *WRONG_ONCE, Voted(against=SUSPECT)], None, []),
        (checks(corrupted(), corrupted()), None, []),
        (checks(suspect=corrupted())[1:], None, []),
    ],
)
def test_arithmetic_outranks_a_vote_and_a_conflict_accuses_nobody(events, role, evidence):
    result = result_of(judged(JOB, *events))
    assert (result["culprit"] and result["culprit"]["role"], result["attribution"]["evidence"]) == (role, evidence)


# Two hosts of two ranks: each holds a tensor-parallel group, and each data-parallel group spans both.
GRID = handshake(Job(tp=2, dp=2), num_ranks=4)
TWO_HOSTS = changed(changed(GRID, SUSPECT, 2, host="other"), SUSPECT, 3, host="other")


@pytest.mark.parametrize(
    ("phase", "site", "ranks", "on_one_host", "on_two"),
    [
        ("forward", "layers.1.mlp", [1], 1, "flagged"),
        ("backward", "layers.1.attention", [3], 3, "other"),
        ("gradient", "layers.1.mlp.up.weight", [1], 1, "flagged"),
        ("forward", "layers.1", [1], None, "flagged"),
        ("forward", "loss", [2], None, "other"),
        ("backward", "embed", [1], None, "flagged"),
        ("forward", "layers.1.mlp", [0, 1], None, "flagged"),
        ("forward", "layers.1.mlp", [1, 3], None, None),
        ("reduced", "layers.1.mlp.up.weight", [1], None, None),
        ("reduced", "norm.weight", [1], None, None),
        ("forward", "(roll-up digest)", [1], None, None),
    ],
)
def test_after_a_collective_no_device_is_named_and_a_host_only_if_it_holds_the_group(
    phase, site, ranks, on_one_host, on_two
):
    first, *others = (mismatch(2, rank, phase=phase, site=site) for rank in ranks)
    one, two = (
        result_of(judged(start, *others, *attempts(2, "aa", "ba", ranks), first=first))["culprit"]
        for start in (GRID, TWO_HOSTS)
    )
    assert (one["host"], one["rank"], one["device"]) == (
        "flagged",
        on_one_host,
        on_one_host and f"GPU-flagged-{on_one_host}",
    )
    assert (two["role"], two["host"]) == (SUSPECT, on_two)


def test_a_group_of_one_has_no_collective_and_one_name_for_two_machines_is_no_host():
    first = mismatch(2, phase=Phase.REDUCED, site="head.weight")
    assert judge(judged(JOB, *WRONG_ONCE, first=first)).culprit.rank == 1
    machines = changed(
        changed(GRID, system=System(name="a", boot_id="1")), rank=3, system=System(name="a", boot_id="2")
    )
    assert judge(judged(machines, *WRONG_ONCE, first=first)).culprit.host is None


@pytest.mark.parametrize(
    ("events", "phase", "rank"),
    [(provenance(), "forward", 1), (provenance(follows_collective=True), "forward", None), ([], "reduced", None)],
)
def test_a_scripts_device_is_named_only_where_no_collective_ran(events, phase, rank):
    assert judge(judged(SCRIPT, *events, *WRONG_ONCE, first=mismatch(2, phase=phase))).culprit.rank == rank


@pytest.mark.parametrize(("part", "rank"), [("first moment", 1), ("working weight", None)])
def test_a_gathered_weight_names_no_device(part, rank):
    assert judge(judged(GRID, *checks(suspect=corrupted(part)))).culprit.rank == rank


@pytest.mark.parametrize("role", Role)
def test_a_fault_that_is_seen_once_says_so(role):
    results = ["aa", "ba"] if role is SUSPECT else ["ab", "bb"]
    once = [*JOB, mismatch(1), *attempts(1, *results), step(1, mismatched=ONE_WRONG)]
    twice = [*once, mismatch(2), step(2, mismatched=ONE_WRONG)]
    repeated = [*JOB, mismatch(1), *attempts(1, "aa", "bb"), Voted(against=role), step(1, mismatched=ONE_WRONG)]
    said = ["seen once: soak again before returning" in headline(RunState.of(each)) for each in (once, twice, repeated)]
    assert said == [True, False, False]


@pytest.mark.parametrize(
    ("own", "verdict"), [({}, "faulty"), ({"follows_collective": True}, "diverged"), (None, "diverged")]
)
def test_another_ranks_software_blocks_an_accusation_where_a_collective_could_carry_it(own, verdict):
    drew = mismatch(2, rank=0, ordinal=3, inputs_equal=False)
    generators = [Provenance(role=role, rank=0, generators={"G": f"0:{role}"}) for role in Role]
    order = order_inspection(RunState.of([*SCRIPT, drew, mismatch(2)]), 2, differs=True)
    assert order.suspect == {0: 3, 1: 5}
    own = [] if own is None else provenance(**own)
    state = RunState.of([*SCRIPT, drew, mismatch(2), *generators, *own, *WRONG_ONCE, Ended()])
    assert (state.findings.first.rank, judge(state).verdict) == (1, verdict)
