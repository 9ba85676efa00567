"""The live page, in the states in which it could say something false."""

import re
import shutil
import urllib.request

import pytest
from playwright.sync_api import expect

from tests.support.browser import LIT_CELLS, assert_on_the_first_screen, open_live, open_report
from tests.support.commands import QUICK, inject, pairing, steps_stored, wait_until
from tests.support.defective_pairs import SMALL_JOB
from tests.support.watching import FOR_EVER
from tests.support.watching import job as watched_job

FAULT = "site=layers.1.mlp,phase=forward,step=10..16,rank=1,bit=30,elements=3"
LONG = (*QUICK, "--duration", "10m")


def start_workers(cluster, *command):
    cluster.worker("reference", "--host", "good", *command), cluster.worker("suspect", "--host", "flagged", *command)


def metrics_of(origin):
    return urllib.request.urlopen(f"{origin}metrics").read().decode()


def test_a_mismatch_is_investigated_then_blamed_and_filters_work_once_the_run_has_exited(page, cluster):
    origin = open_live(
        page,
        cluster,
        "coordinator",
        *SMALL_JOB,
        "--attribution-budget",
        "6s",
        "--tp",
        "2",
        "--steps",
        "30",
        *inject(FAULT),
    )
    expect(page.locator("#status")).to_have_text("Nothing compared yet")
    start_workers(cluster)
    expect(page.locator("#status")).to_have_text("Mismatch: finding out which node")
    assert "not replayed" not in page.inner_text("body")
    expect(page.locator("#status")).to_have_text("Faulty")
    assert cluster.finish().code == 11
    expect(page.locator("#freshness")).to_contain_text("ended")
    wait_until(lambda: page.evaluate(LIT_CELLS) == [[1, step, step + 1, 1] for step in range(10, 17)])
    page.select_option("#rank", "0")
    wait_until(lambda: not page.evaluate(LIT_CELLS))
    page.select_option("#rank", "1"), page.select_option("#phase", "forward")
    wait_until(lambda: page.evaluate(LIT_CELLS))
    assert not [each for each in page.problems if "ERR_CONNECTION_REFUSED" not in each]  # It looks for a next run.
    assert all(url.startswith((origin, "data:", "blob:")) for url in page.requests_made)


@pytest.mark.extended
def test_a_frozen_reference_is_named_on_the_page_in_status_and_in_the_report(page, cluster):
    open_live(page, cluster, "coordinator", *LONG), start_workers(cluster)
    expect(page.locator("#status")).to_have_text("No mismatch so far")
    page.locator("#reason").select_text()
    cluster.wait_for_step(steps_stored(cluster.out) + 40)
    assert "this is not yet a match" in page.evaluate("getSelection().toString()")

    cluster.ranks("reference")[0].suspend()
    expect(page.locator("h1")).to_have_text("Stalled good")
    wait_until(lambda: pairing("status", cluster.out).stdout.startswith("INCONCLUSIVE good: stalled"))
    open_report(report := page.context.browser.new_page(), cluster.out)
    expect(report.locator("h1")).to_have_text("Stalled good")
    expect(report.locator("#tiles .reference")).to_contain_text("stalled")

    cluster.processes["coordinator"].kill()
    expect(page.locator("#status")).to_have_text("Coordinator lost")
    expect(page.locator("#action")).to_contain_text(f"pairing status {cluster.out}")


@pytest.mark.extended
def test_a_suspect_that_stays_frozen_through_a_restart_is_stalled_and_the_page_follows_it_to_faulty(page, cluster):
    job = (*LONG, "--checkpoint-every", "10", "--restarts", "1", "--timeout", "20s", "--fail-fast")
    origin = open_live(page, cluster, "coordinator", *job, *inject("site=layers.1.mlp,step=60,bit=30"))
    start_workers(cluster), cluster.wait_for_step(12)
    frozen = [cluster.processes["suspect"], *cluster.processes["suspect"].children(recursive=True)]
    [each.suspend() for each in frozen]
    expect(page.locator("#reason")).to_contain_text("The suspect has not joined again")
    expect(page.locator("h1")).to_have_text("Stalled flagged")
    assert 'pairing_stalled{pair="run"} 1.0' in metrics_of(origin)
    [each.resume() for each in frozen]
    expect(page.locator("h1")).to_have_text("Faulty flagged")


def test_a_tab_whose_timers_have_stopped_still_gets_the_verdict(page, cluster):
    page.add_init_script("const wait = setTimeout; setTimeout = (then, ms) => ms < 500 && wait(then, ms)")
    open_live(page, cluster, "coordinator", *QUICK, "--steps", "3")
    expect(page.locator("#status")).to_have_text("Nothing compared yet")
    start_workers(cluster)
    assert cluster.finish().code == 0
    expect(page.locator("#status")).to_have_text("No fault seen")
    assert page.inner_text("#banner").lower().count("no fault seen") == 1
    expect(page.locator("#plots h2:visible")).to_have_text(["Loss"])


def test_a_guards_alarm_and_the_next_action_are_in_the_banner_while_it_trains(page, cluster):
    open_live(
        page, cluster, "train", *LONG, "--guard", "qk-recompute", *inject("site=layers.1.attention.query,step=3,bit=22")
    )
    expect(page.locator("#status")).to_have_text("Corruption caught")
    expect(page.locator("#action")).to_have_text("pair this node with a healthy one")
    assert "live" in page.inner_text("#freshness")


def test_a_sweep_shows_its_nodes_by_rounds_and_links_to_a_pairing(page, cluster):
    job = (*QUICK, "--nodes", "a,b", "--rounds", "3", "--linger", "2m", *inject("site=head,step=3,bit=9,node=b"))
    open_live(page, cluster, "sweep", *job)
    for host in "ab":
        cluster.start(host, "worker", "--coordinator", cluster.address, "--host", host)
    expect(page.locator("h1")).to_have_text("Faulty b")
    expect(page.locator("#rounds li", has_text="faulty").locator(".differs")).to_have_attribute(
        "title", "differs in round 2 (bfloat16)"
    )
    page.locator("#bad-nodes a").click()
    expect(page.locator("#recent")).to_contain_text("head")


def test_a_watchs_page_gives_its_coverage_and_says_when_the_job_is_no_longer_watched(page, cluster):
    open_live(page, cluster, "watch", "--", "env", "PAUSE=0.05", *watched_job(FOR_EVER))
    expect(page.locator("#status")).to_have_text("Watching: no fault seen")
    assert_on_the_first_screen(page, "That is a sample")
    for words in ("Could be checked", "Cost", "not seen"):
        expect(page.get_by_text(words, exact=True).first).to_be_visible()
    next(each for each in cluster.everyone() if "--as-coordinator" in each.cmdline()).kill()
    expect(page.locator("#reason")).to_contain_text("The job may no longer be watched")
    open_report(page, cluster.out)
    expect(page.locator("#status")).to_have_text("Not watched")


def test_two_workers_of_one_host_name_are_told_apart_everywhere_and_the_links_outlive_the_sweep(page, cluster):
    job = (*QUICK, "--nodes", "2", "--rounds", "2", *inject("site=head,step=1,bit=9,node=vm #2"))
    open_live(page, cluster, "sweep", *job)
    cluster.start("first", "worker", "--coordinator", cluster.address, "--host", "vm")
    expect(page.locator("h1")).to_have_text("Waiting for nodes to join node 2")
    expect(page.locator("#run")).to_contain_text(f"its report will be in {cluster.out}/report.html")
    cluster.start("second", "worker", "--coordinator", cluster.address, "--host", "vm")
    page.locator("#rounds a").first.click()
    expect(page.locator("#run-name")).to_contain_text("pair")
    assert cluster.finish().result["culprit"]["node"] == "vm #2"
    for address in (None, (cluster.out / "report.html").as_uri() + "#pairings/1"):
        if address:
            shutil.rmtree(cluster.out / "pairings"), page.goto(address)
        expect(page.locator("#recent")).to_contain_text("head")
        said = page.inner_text("#banner") + page.inner_text("#observed")
        assert "vm #2 failed to repeat" in said and not re.search("the (suspect|reference)", said)
        for link in ("#back a", "#bad-nodes a"):
            expect(page.locator("h1")).to_have_text("Faulty vm #2")
            expect(page.get_by_text("The evidence against vm #2")).to_be_visible()
            page.locator(link).click()
        expect(page.locator("#tiles .culprit b")).to_have_text("vm #2")
        expect(page.locator("#heat .heatmaplayer image")).to_be_attached()


def test_a_mismatch_stays_in_the_banner_when_the_coordinator_is_killed_during_attribution(page, cluster):
    job = (*SMALL_JOB, "--attribution-budget", "5m", *inject("site=layers.1.mlp,step=2,bit=30,probability=1"))
    open_live(page, cluster, "coordinator", *job), start_workers(cluster)
    expect(page.locator("#reason")).to_contain_text("attribution is under way")
    cluster.processes["coordinator"].kill()
    expect(page.locator("#freshness")).to_have_text("not live")
    word, host = pairing("status", cluster.out).stdout.partition(":")[0].split(" ", 1)
    assert word in ("FAULTY", "DIVERGED")
    expect(page.locator("h1")).to_have_text(f"{word.capitalize()} {host}")
    expect(page.locator("#warning")).to_contain_text("No answer from the coordinator")


@pytest.mark.extended
def test_a_sweep_that_is_killed_during_a_pairing_has_the_verdict_of_status_in_its_banner(page, cluster):
    job = (*SMALL_JOB, "--nodes", "a,b", "--rounds", "2", "--attribution-budget", "5m")
    open_live(page, cluster, "sweep", *job, *inject("site=layers.1.mlp,step=1,bit=30,node=a"))
    for host in "ab":
        cluster.start(host, "worker", "--coordinator", cluster.address, "--host", host)
    page.locator("#rounds a").first.click()
    expect(page.locator("#reason")).to_contain_text("attribution is under way")
    page.locator("#back a").click()
    expect(page.locator("#run-name")).to_contain_text("Sweep")
    cluster.processes["coordinator"].kill()
    expect(page.locator("h1")).to_have_text("Faulty a")
    assert pairing("status", cluster.out).stdout.startswith("FAULTY a:")


def test_a_live_page_names_a_lone_worker_keeps_its_zoom_and_goes_on_past_a_frozen_worker(page, cluster):
    open_live(page, cluster, "coordinator", *LONG)
    cluster.worker("suspect", "--host", "flagged")
    expect(page.locator("#tiles .suspect")).to_have_text("suspectflaggedwaiting for the other side")
    cluster.worker("reference", "--host", "good"), cluster.wait_for_step(10)
    expect(page.locator("#tiles")).to_contain_text(re.compile(r"0:09:\d\d left"))

    area = page.locator("#loss .nsewdrag").bounding_box()
    x, y = area["x"] + area["width"] / 4, area["y"] + area["height"] / 2
    page.mouse.move(x, y), page.mouse.down(), page.mouse.move(x + area["width"] / 4, y, steps=4), page.mouse.up()
    zoomed = wait_until(lambda: (found := page.evaluate("loss.layout.xaxis.range"))[0] > 0 and found)
    cluster.processes["suspect"].suspend()
    expect(page.locator("#warning")).to_contain_text("The suspect's worker has been frozen")
    expect(page.locator("#status")).to_have_text("No mismatch so far")
    assert page.evaluate("loss.layout.xaxis.range") == zoomed and page.evaluate("loss.data[0].x.at(-1)") > 2 * zoomed[1]
    page.mouse.dblclick(x, y, delay=30)
    wait_until(lambda: page.evaluate("loss.layout.xaxis.range")[0] < 0)


def test_the_text_needs_no_plotly_and_a_finished_tab_follows_the_next_run_at_its_address(page, cluster):
    page.route("**/plotly.js", lambda _: None)  # It never comes.
    origin = open_live(page, cluster, "run", *QUICK, "--steps", "2")
    expect(page.locator("#status")).to_have_text("No fault seen")
    assert cluster.finish().code == 0
    again = "--listen", cluster.address, "--http", origin.split("/")[2], "--out", cluster.folder / "next"
    cluster.start("next", "coordinator", *again)
    expect(page.locator("#status")).to_have_text("Nothing compared yet")
