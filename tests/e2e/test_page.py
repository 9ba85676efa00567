import pytest
from playwright.sync_api import expect, sync_playwright

from pairing.cli.main import dispatch
from pairing.store.folder import RunFolder
from tests.support.commands import QUICK, free_address, inject, wait_until
from tests.support.events import handshake, mismatch, step
from tests.support.programs import program

expect.set_options(timeout=60_000)
LIT_CELLS = """() => { const { z, dx } = heat.data[0];
    return z.flatMap((row, r) => row.flatMap((n, b) => n ? [[r - 1, b * dx, (b + 1) * dx, n]] : [])); }"""


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
        page = playwright.chromium.launch(executable_path=program("chromium"), args=flags).new_page()
        page.problems, page.requests_made = [], []
        page.on("console", lambda message: message.type == "error" and page.problems.append(message.text))
        page.on("pageerror", lambda error: page.problems.append(error))
        page.on("request", lambda request: page.requests_made.append(request.url))
        yield page


def open_live(page, cluster, *job):
    http = free_address()
    cluster.coordinator(*QUICK, "--duration", "10m", "--http", http, *job)
    wait_until(lambda: f"http://{http}/" in (cluster.folder / "coordinator.err").read_text())
    page.goto(f"http://{http}/")
    expect(page.locator("#status")).to_have_text("Nothing compared yet")
    cluster.worker("reference"), cluster.worker("suspect")
    return f"http://{http}/"


def test_a_mismatch_appears_at_its_cell_while_the_job_runs(page, cluster):
    origin = open_live(page, cluster, "--tp", "2", *inject("site=layers.2.attention,phase=backward,step=5,rank=1"))
    expect(page.locator("#status")).to_have_text("Faulty")
    expect(page.locator("#injected")).to_contain_text("a drill")
    expect(page.locator("#recent")).to_contain_text("layers.2.attention")
    ((layer, first, last, count),) = wait_until(lambda: page.evaluate(LIT_CELLS))
    assert (layer, count) == (2, 1) and first <= 5 < last
    page.select_option("#rank", "0")
    wait_until(lambda: not page.evaluate(LIT_CELLS))
    page.select_option("#rank", "1"), page.select_option("#phase", "backward")
    wait_until(lambda: page.evaluate(LIT_CELLS))
    assert not page.problems and all(url.startswith((origin, "data:", "blob:")) for url in page.requests_made)


def test_silence_does_not_look_like_health(page, cluster):
    open_live(page, cluster)
    expect(page.locator("#status")).to_have_text("No mismatch so far")
    cluster.ranks("suspect")[0].suspend()
    expect(page.locator("#status")).to_have_text("Stalled")
    expect(page.locator("#reason")).to_contain_text("suspect's rank 0")
    cluster.everyone()
    cluster.processes["coordinator"].kill()
    expect(page.locator("#status")).to_have_text("Coordinator lost")


def test_the_report_of_a_killed_run_stands_alone_and_names_stay_text(page, tmp_path):
    markup = "</script><img src=x onerror=console.error(1)><!--"
    folder = RunFolder.create(tmp_path)
    for event in [*handshake(host=markup), step(1), mismatch(2, site=markup)]:
        folder.append(event)
    dispatch(["report", str(tmp_path)])
    page.set_viewport_size({"width": 380, "height": 800})
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.locator("#host")).to_have_text(f"{markup} and good")
    expect(page.locator("#recent")).to_contain_text(markup)
    expect(page.locator("#warning")).to_have_text("The run was killed.")
    assert page.evaluate("document.documentElement.scrollWidth") <= 380
    assert not page.problems and [url for url in page.requests_made if not url.startswith(("data:", "blob:"))] == [
        page.url
    ]
