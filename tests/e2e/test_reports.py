"""Each kind of report leads with its answer, on a laptop and on a phone, and its plots are honest."""

import sys

from playwright.sync_api import expect

from pairing.compare.tallies import Tally
from pairing.probe.keys import Phase
from pairing.store.events import Ended, Failed
from tests.support.browser import LIT_CELLS, PHONE, assert_on_the_first_screen, open_report
from tests.support.commands import AMPLE, wait_until
from tests.support.events import SUSPECT, attempts, handshake, mismatch, step, store
from tests.support.memory import run_job
from tests.support.programs import ROOT
from tests.support.sweeps import Swept, convicting

FAULT = "site=layers.1.mlp,phase=forward,step=10..16,rank=1,bit=30,elements=3"


def open_events(page, path, events):
    store(path, events)
    open_report(page, path)


def traces(page, name):
    return wait_until(lambda: page.evaluate("id => document.getElementById(id)?.data", name))


def test_a_conviction_leads_with_the_device_the_operator_the_evidence_and_the_reproducer(page, tmp_path):
    run_job(tmp_path, "op=aten.silu.default,bit=31,probability=0.5", fail_fast=True, attribution_budget=AMPLE)
    open_report(page, tmp_path)
    assert_on_the_first_screen(
        page,
        "the suspect, ",
        "aten.silu.default, float32",
        "wrong in 0 of",
        "repetition:",
        "python reproducer/repro.py",
        "--bundle",
        "Lockstep pair of the model tiny",
        str(tmp_path),
    )


def test_a_check_leads_with_every_cause(page, command_here):
    run = command_here("check", "--", sys.executable, ROOT / "examples/two_mistakes.py")
    open_report(page, run.folder)
    causes = run.result["causes"]
    assert len(causes) == 2 and not page.locator("#plots h2:visible", has_text="ismatch").count()
    assert_on_the_first_screen(page, *(each[name] for each in causes for name in ("source", "fix")))


def test_a_faulty_references_bits_are_its_own_departure(page, tmp_path):
    run = run_job(tmp_path, "site=layers.1.mlp,step=2,bit=30,role=reference")
    open_report(page, tmp_path)
    assert [each["direction"] for each in run.result["evidence"]["flips"]] == ["1→0"]
    assert {each["name"]: each["x"] for each in traces(page, "flips")} == {"0→1": [30], "1→0": []}
    expect(page.locator("#facts")).to_contain_text("bit 30 (exponent) went 0→1")


def test_drift_shows_only_what_was_measured(page, tmp_path):
    run = run_job(tmp_path / "finite", FAULT.replace("bit=30", "bit=22"), mode="drift", tp=2, steps=24, drift_every=12)
    open_report(page, run.folder)
    measured, zeros = traces(page, "drift")
    assert measured["mode"] == "markers" and [x for x, y in zip(measured["x"], measured["y"], strict=True) if y] == [
        12,
        24,
    ]
    assert zeros["x"] == list(range(10)) and traces(page, "ranks")[0]["y"] == [0, 1]
    expect(page.locator("#heat")).to_contain_text("the sides have drifted apart")

    open_report(page, run_job(tmp_path / "infinite", "site=head,step=2,kind=nan", mode="drift", steps=3).folder)
    measured, infinite, _ = traces(page, "drift")
    assert not any(measured["y"]) and infinite["yaxis"] == "y2"
    expect(page.locator("#drift")).to_contain_text("not finite")


def test_80_layers_of_8_ranks_fit_and_a_bucket_says_which_steps_it_holds_and_the_keyboard_filters(page, tmp_path):
    wrong = (Tally(5, Phase.FORWARD, "mlp", 63, 1, 1, 0.5),)
    steps = [step(number, mismatched=wrong * (number == 777)) for number in range(1000)]
    found = [mismatch(777, rank=5, site="layers.63.mlp"), *attempts(777, "aa", "ba", (5,))]
    open_events(page, tmp_path, [*handshake(num_ranks=8, num_layers=80), *steps[:777], *found, *steps[777:], Ended()])
    assert_on_the_first_screen(page, "GPU-flagged-5")
    assert [text for row in traces(page, "heat")[0]["text"] for text in row if text] == [
        "steps 776 to 779, layer 63: 1"
    ]
    assert not [each for each in page.locator("#ranks .ytick").all_text_contents() if not each.isdecimal()]
    for plot in page.locator("#plots > :visible").all():
        assert all(plot.locator(part).first.text_content() for part in ("h2", ".caption", ".xtitle", ".ytitle"))
    page.keyboard.press("Tab"), page.keyboard.press("ArrowDown")
    wait_until(lambda: not page.evaluate(LIT_CELLS))
    assert page.evaluate("[document.activeElement.id, rank.value]") == ["rank", "0"]

    page.set_viewport_size(PHONE)
    assert all(
        box["x"] + box["width"] <= PHONE["width"]
        for box in (each.bounding_box() for each in page.locator("#recent td").all())
    )
    page.emulate_media(media="print")
    cut_off = "(all) => all.filter((each) => each.clientHeight && each.scrollHeight > each.clientHeight + 1).length"
    assert not page.locator("#tables *").evaluate_all(cut_off)


def test_a_sweep_leads_with_its_bad_nodes(page, tmp_path):
    nodes = {f"node-{number}": "oxx" if number in (17, 40) else "ooo" for number in range(64)}
    (swept := Swept(nodes)).pair(convicting(["node-17", "node-40"], steady_in=2))
    open_events(page, tmp_path, swept.events)
    assert_on_the_first_screen(page, "GPU-node-17", "GPU-node-40", "2 of 64")


def test_a_campaign_leads_with_its_best_detector_and_its_cost(page, command_here, tmp_path):
    (tmp_path / "plan.toml").write_text(
        'faults = 2\nclean-steps = 2\nfault-steps = [2]\nhorizon = 1\nguards = ["abft"]\n'
        'sites = ["backward layers.N.mlp"]\nbits = [22]\n[job]\nseq-len = 8\n'
    )
    run = command_here("campaign", "plan.toml")
    (run.folder / "report.html").unlink()
    page.emulate_media(color_scheme="dark"), open_report(page, run.folder)
    expect(page.locator("h1")).to_have_text("Best detector lockstep")
    assert_on_the_first_screen(
        page, "2 of 2 harmful faults", "its digests alone add", "it needs a second node", "no more hardware"
    )
    assert (
        traces(page, "by-site")
        and page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(15, 18, 23)"
    )


def test_the_report_of_a_killed_run_stands_alone_and_names_and_output_stay_text(page, tmp_path):
    markup = "</script><img src=x onerror=console.error(1)><!--"
    failed = Failed(failure="workload", role=SUSPECT, detail="exited with status 1", output=f"ValueError: {markup}")
    open_events(page, tmp_path, [*handshake(host=markup), step(1), mismatch(2, site=markup), failed])
    expect(page.locator("#host")).to_have_text(f"{markup} and good")
    expect(page.locator("#recent")).to_contain_text(markup)
    expect(page.locator("#warning")).to_have_text("The run was killed after 1 step.")
    assert_on_the_first_screen(page, f"ValueError: {markup}")
    assert not page.problems and [url for url in page.requests_made if not url.startswith(("data:", "blob:"))] == [
        page.url
    ]
