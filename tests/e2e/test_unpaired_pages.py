"""What a watch and the guards show, in the states in which they could name the wrong node or read as calm."""

import time
from pathlib import Path

import pytest
from playwright.sync_api import expect

from pairing.config.comparison import Comparison
from pairing.config.job import Job
from pairing.guards.alarms import Alarm
from pairing.guards.guarded_rules import GuardsChosen
from pairing.hardware.inventory import Device
from pairing.report.liveness import Liveness, Present
from pairing.report.page_data import view_of
from pairing.report.result import result_of
from pairing.report.run_view import view_for
from pairing.report.status import Status
from pairing.report.tiles import side_tile
from pairing.store.events import Ended, Started, Step
from pairing.store.handshake import Joined
from pairing.store.state import RunState
from pairing.verdict.judgement import Culprit
from pairing.watch.replica_vote import by_device
from pairing.watch.watch_events import Checking, Concluded, Hit, JobEnded, NodeChecked, WatchBegan
from tests.support.browser import open_report
from tests.support.events import SUSPECT, store

HOSTS = ("good", "bad", "third")
RANKS = [
    Joined(
        role=SUSPECT, rank=rank, num_ranks=3, host=host, device=Device(kind="cuda", id=f"GPU-{host}"), workload="script"
    )
    for rank, host in enumerate(HOSTS)
]
GUARDED = [Started(job=Comparison(), kind="guarded"), GuardsChosen(guards=["loss-spike"]), *RANKS]


def watch(wrong_on_bad=0):
    def totals(node, host):
        work = Checking(runs={"repeat": 9}, wrong={"repeat": wrong_on_bad * (host == "bad")})
        return NodeChecked(node=node, host=host, steps=9, is_active=True, work=work)

    began = Started(job=Comparison(), kind="watch"), WatchBegan(budget=0.01, on_fault="stop")
    return [*began, *RANKS, *(totals(*each) for each in enumerate(HOSTS))]


def shown(events, is_alive=True):
    return view_of(RunState.of(events), Liveness(is_alive), Path("run"))


def rows_of(view, table):
    return next(each["rows"] for each in view["tables"] if each["id"] == table)


@pytest.mark.parametrize(("is_tied", "sighted"), [(True, []), (False, ["good", "bad"])])
def test_replicas_that_differ_fall_on_all_of_their_hosts_alike_and_a_tie_is_no_sighting(
    page, tmp_path, is_tied, sighted
):
    place = {"check": "replicas", "step": 5, "phase": "update", "site": "head.weight"}
    hits = [Hit(node=x.rank, host=x.host, rank=x.rank, device=x.device, **place) for x in RANKS[:2]]
    events = watch()
    for number, hit in enumerate(by_device(hits, is_tied=is_tied), start=1):
        events += [hit.model_copy(update={"number": number}), Concluded(hit=number, outcome="undecided", detail="x")]
    state = RunState.of(events := [*events, Ended()])
    assert [host for each in view_for(state).tested() for host, _ in each.sighted] == sighted
    assert not is_tied or result_of(state)["hits"][0]["rank"] is None
    open_report(page, store(tmp_path, events).path)
    expect(page.locator("#host")).to_have_text("bad, good" if is_tied else "good, bad")
    expect(page.locator("#nodes [data-column=Wrong]")).to_have_text(["1", "1", "0"])
    expect(page.locator("code").first).to_have_text("repeat")
    assert page.inner_text("#banner").lower().count("a check failed") == 1


@pytest.mark.parametrize("is_alive", [True, False])
def test_a_wrong_result_that_is_counted_but_not_yet_on_record_is_suspicious(is_alive):
    view = shown(watch(wrong_on_bad=2), is_alive)
    assert (view["status"], view["host"]) == ("suspicious", "bad") and "2 checks failed on bad" in view["reason"]
    assert shown(watch())["status"] == "watching"


@pytest.mark.parametrize(
    ("check", "route", "status"), [("recompute", None, "suspicious"), ("reroute", "shuffle", "watched")]
)
def test_what_software_explains_covers_only_its_own_kind_of_check(check, route, status):
    hit = Hit(number=1, host="good", rank=0, check=check, route=route, step=5, phase="forward", site="x")
    events = [*watch(wrong_on_bad=2), hit, Concluded(hit=1, outcome="software", detail="x"), Ended()]
    assert shown(events)["status"] == status
    assert [each.judgement.word for each in view_for(RunState.of(events)).tested()] == ["watched", status, "watched"]


@pytest.mark.parametrize(
    ("code", "said"), [(3, "exited with status 3"), (-9, "was killed by SIGKILL"), (-35, "was killed by signal 35")]
)
def test_a_watched_job_that_crashed_says_so_in_the_banner(code, said):
    view = shown([*watch(), JobEnded(node=1, host="bad", exit_code=code), Ended()])
    assert view["action"] == f"but the job {said}"
    assert [row[1] for row in rows_of(view, "nodes")] == ["not watched", "its job has ended", "not watched"]


@pytest.mark.parametrize("events", [watch(), GUARDED], ids=["watch", "guarded"])
def test_a_job_that_has_stopped_stepping_is_not_calm(events):
    def warning(age, seconds, *more):
        return shown([*events, Step(step=9, time=time.time() - age, seconds=seconds), *more])["warning"]

    assert warning(100, 1).startswith("For 10")
    assert not (warning(5, 1) or warning(100, 60) or warning(100, 1, Ended()))


def test_a_killed_run_points_to_no_report():
    assert shown(GUARDED, is_alive=False)["report"] is None and shown(GUARDED)["report"] == "run/report.html"


def test_the_culprits_tile_leaves_out_the_other_hosts_of_its_side():
    culprit = Culprit(SUSPECT, ("bad",), 1, RANKS[1].device, None, (), False, None)
    now = Present("ended", "faulty", "bad", "")
    tile = side_tile(RunState.of(GUARDED), SUSPECT, Liveness(False), now, culprit)
    assert tile.value == "bad" and "GPU-bad" in tile.lines[0]


def test_a_corruption_is_listed_before_any_number_of_skipped_batches():
    skipped = [Alarm(step=step, guard="loss-spike", outcome="skipped") for step in range(1, 21)]
    assert "20 batches were skipped" in shown([*GUARDED, *skipped, Ended()])["action"]
    corruption = Alarm(step=21, guard="loss-spike", outcome="corruption", rank=1)
    rows = shown([*GUARDED, *skipped, corruption, *skipped[:1], Ended()])["answer"][0]["rows"]
    assert rows[0][1].endswith("22 alarms in 21 steps") and rows[1][1].startswith("step 21,")
    assert rows[-1] == ("also", "13 more, which result.json lists")


@pytest.mark.parametrize(("outcome", "status"), [("corruption", "alarm"), ("unresolved", "diverged")])
def test_the_page_and_status_agree_on_the_built_in_jobs_alarms(outcome, status):
    events = [Started(job=Job(guard=["abft"], steps=1), kind="train"), Alarm(step=1, guard="abft", outcome=outcome)]
    events += [Step(step=1), Ended()]
    assert shown(events)["status"] == Status.of(RunState.of(events), Liveness(False)).row[1] == status
