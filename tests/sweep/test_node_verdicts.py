import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pairing.config.comparison import Comparison
from pairing.config.job import Job
from pairing.hardware.inventory import Capacity
from pairing.probe.keys import Role
from pairing.report.result import result_of
from pairing.report.run_view import view_for
from pairing.report.schema import result_model
from pairing.report.summary import summary
from pairing.store.events import Started
from pairing.store.kinds import RunKind
from pairing.store.state import RunState
from pairing.sweep.jobs import JobRounds
from pairing.sweep.nodes import Conviction, sweep_of
from pairing.sweep.sweep_traces import node_to_save
from pairing.verdict.rules import judge
from tests.support.sweeps import Swept, convicting


def named(verdict, swept):
    return "".join(sorted(name for name, each in swept.verdicts.items() if each == verdict))


@given(st.lists(st.sampled_from(["ooo", "ooo", "xxx", "yyy"]), min_size=2, max_size=7))
def test_with_one_healthy_node_just_the_broken_ones_are_convicted_whoever_is_the_majority(digests):
    nodes = dict(zip("abcdefgh", [*digests, "ooo"], strict=False))
    broken = "".join(name for name, own in nodes.items() if own != "ooo")
    (swept := Swept(nodes)).pair(convicting(broken))
    assert named("faulty", swept) == broken and len(named("match", swept)) == len(nodes) - len(broken)
    assert judge(swept.state).exit_code == (11 if broken else 0)
    if saved := node_to_save(swept.state):
        assert saved.name not in broken
    assert bool(saved) == (len(nodes) - len(broken) > 1)


def test_an_outlier_is_paired_with_the_majority_and_a_vote_alone_convicts_nobody():
    swept = Swept({"a": "oxo", "b": "oyo", "c": "ooo", "d": "ooo", "e": "ooo"})
    assert swept.pair(lambda *_: {}) == ["ac", "bc"] and sweep_of(swept.state).pairings[0].rounds == (2,)
    assert (named("diverged", swept), named("match", swept), judge(swept.state).culprit) == ("ab", "cde", None)


def test_a_tie_that_attribution_does_not_settle_clears_nobody():
    (swept := Swept({"a": "oo", "b": "oo", "c": "ox", "d": "ox"})).pair(lambda *_: {})
    assert named("diverged", swept) == "abcd"


def test_a_node_that_gave_a_convicted_majoritys_value_is_not_cleared_by_a_pairing_that_fails():
    swept = Swept({"a": "xx", "b": "xx", "c": "xx", "d": "oo", "e": "oo"})
    swept.pair(convicting("ab"))
    assert (named("faulty", swept), named("diverged", swept), named("match", swept)) == ("ab", "c", "de")


def test_a_reference_that_errs_now_and_then_neither_taints_the_majority_nor_clears_the_outlier():
    swept = Swept({"a": "oo", "b": "oo", "c": "oo", "d": "xo"})
    assert swept.pair(convicting("a", steady_in=None)) == ["da", "db"]
    assert (named("faulty", swept), named("diverged", swept), named("match", swept)) == ("a", "d", "bc")


@pytest.mark.parametrize(
    ("nodes", "again", "faulty", "seen_once"),
    [
        ({"a": "oxo", "b": "ooo", "c": "ooo"}, "o", "a", True),
        ({"a": "oxy", "b": "ooo", "c": "ooo"}, "o", "a", False),
        ({"a": "oxo", "b": "ooo"}, "x", "b", True),
        ({"a": "oxo", "b": "ooo", "c": "ooo"}, "z", "", None),
        ({"a": "oxo", "b": "ooo", "c": "ooo"}, "x", "", None),
    ],
)
def test_a_pairing_that_matches_is_a_replay_and_convicts_only_if_it_gives_the_peers_value(
    nodes, again, faulty, seen_once
):
    (swept := Swept(nodes)).pair(lambda *_: {"verdict": "match", "digests": {2: ord(again)}})
    culprit = judge(swept.state).culprit
    assert (named("faulty", swept), culprit and culprit.seen_once) == (faulty, seen_once)
    assert judge(swept.state).exit_code == (11 if faulty else 10)


def test_a_majority_that_does_not_repeat_itself_is_not_cleared_and_leaves_no_trace():
    (swept := Swept({"a": "oxo", "b": "ooo", "c": "ooo"})).pair(
        lambda *_: {"verdict": "match", "digests": {2: ord("x")}}
    )
    assert named("diverged", swept) == "abc" and not node_to_save(swept.state)


def test_a_fault_that_was_seen_once_does_not_clear_the_other_node_in_every_round():
    once = {"verdict": "faulty", "conviction": Conviction(role=Role.SUSPECT, seen_once=True)}
    (swept := Swept({"a": "xoo", "b": "ooy"})).pair(lambda *_: once)
    assert swept.verdicts == {"a": "faulty", "b": "inconclusive"}


def test_each_node_has_its_own_verdict_and_the_gravest_leads():
    lost = {"failure": "lost", "detail": "was lost", "is_gone": True}
    nodes = {"a": "ooo", "b": "ooo", "c": "o", "d": "zzz", "e": "oox", "f": "x"}
    (swept := Swept(nodes, groups={"d": 1}, failures={"c": lost, "f": lost})).pair(convicting("e", steady_in=3))
    result = result_of(swept.state)
    jsonschema.validate(result, result_model().model_json_schema(mode="serialization"))
    assert [(each["host"], each["verdict"]) for each in result["nodes"]] == [
        ("e", "faulty"),
        ("f", "diverged"),
        ("d", "not-comparable"),
        ("c", "inconclusive"),
        ("a", "match"),
        ("b", "match"),
    ]
    assert (result["verdict"], result["culprit"]["device"]) == ("faulty", "GPU-e") and "driver (1 against 0)" in result[
        "nodes"
    ][2]["reason"]
    assert (result["nodes"][0]["rounds"]["wrong"], result["nodes"][0]["rounds"]["runs"]) == (1, 3)
    assert summary(swept.state).startswith("FAULTY e: take it out of service")


def test_no_node_passes_before_the_end_or_on_rounds_that_nobody_else_did():
    assert set(Swept({"a": "ooo", "b": "ooo"}).verdicts.values()) == {"inconclusive"}
    (swept := Swept({"a": "ooo", "b": "o"}, failures={"b": {"failure": "killed"}})).pair(None)
    assert set(swept.verdicts.values()) == {"inconclusive"}
    (timed := Swept({"a": "ooooo", "b": "oo"}, Job(duration="1m", round_type=["float32", "bfloat16", "float16"]))).pair(
        None
    )
    assert judge(timed.state).verdict == "match" and "(not covered: float16, operators)" in judge(timed.state).reason


def test_a_pairing_runs_the_disputed_rounds_and_a_drills_steps_move_with_them():
    job = Job(rounds=9, inject=["site=head,step=6..13,node=a", "site=embed,node=c"])
    (swept := Swept({"a": "ooxoooxoo", "b": "o" * 9, "c": "o" * 9}, job)).pair(lambda *_: {})
    paired = JobRounds(job).job_of(sweep_of(swept.state).pairings[0])
    assert paired.round == (3, 7) and not paired.faults_for(Role.REFERENCE, paired=True)
    assert paired.inject == ("site=head,step=2..2,role=suspect", "site=head,step=3..3,role=suspect")


def test_a_node_with_gpus_loads_them_all_unless_told_otherwise():
    gpus = Capacity(96, 8, 80 << 30)
    assert (job := JobRounds.job_for(Job(), gpus)).dp == 8 and job.model.startswith("wide-")
    assert (job := JobRounds.job_for(Job(dp=1, model="tiny"), gpus)).dp == 1 and job.model == "tiny"


def test_a_sweep_shows_its_planned_rounds_before_any_worker_has_joined():
    state = RunState(Started(job=Comparison(), kind=RunKind.SWEEP, nodes=["a", "b"]))
    assert view_for(state).progress() == (0, 40, "nodes: 2 not joined")


def test_a_bad_node_that_had_the_references_part_in_a_tie_goes_by_its_name():
    words = {"reason": "The reference errs, and the suspect does not.", "facts": [("on the reference", "wrong")]}
    swept = Swept({"good": "oo", "bad": "xx"})
    assert swept.pair(lambda *names: convicting(["bad"])(*names) | words) == ["goodbad"]
    text = summary(swept.state)
    assert "bad errs, and good does not" in text and "on bad" in text and "reference" not in text
