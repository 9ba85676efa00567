"""Chromium, and what the page's tests read from it."""

import pytest
from playwright.sync_api import expect, sync_playwright

from pairing.cli.main import dispatch
from tests.support.commands import free_address, wait_until
from tests.support.programs import program

expect.set_options(timeout=60_000)
LAPTOP, PHONE = {"width": 1280, "height": 800}, {"width": 390, "height": 844}
LIT_CELLS = """() => { const { z, dx } = heat.data?.[0] ?? { z: [] };
    return z.flatMap((row, r) => row.flatMap((n, b) => n ? [[r - 1, b * dx, (b + 1) * dx, n]] : [])); }"""


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
        page = playwright.chromium.launch(executable_path=program("chromium"), args=flags).new_page(viewport=LAPTOP)
        page.problems, page.errors, page.requests_made = [], [], []
        page.on("console", lambda message: message.type == "error" and page.problems.append(message.text))
        page.on("pageerror", lambda error: page.errors.append(error))
        page.on("request", lambda request: page.requests_made.append(request.url))
        yield page
        assert not page.errors


def open_live(page, cluster, command, *job):
    http = free_address()
    listen = ("--listen", cluster.address) if command in ("coordinator", "sweep") else ()
    cluster.start("coordinator", command, *listen, "--out", cluster.out, "--http", http, *job)
    wait_until(lambda: f"http://{http}/" in (cluster.folder / "coordinator.err").read_text())
    page.goto(f"http://{http}/", wait_until="domcontentloaded")
    return f"http://{http}/"


def open_report(page, folder):
    assert dispatch(["report", str(folder)]) == 0
    page.goto((folder / "report.html").as_uri())


def assert_on_the_first_screen(page, *texts):
    """On a laptop and on a phone, and with nothing cut off at the side."""
    for size in (PHONE, LAPTOP):
        page.set_viewport_size(size)
        wait_until(lambda size=size: page.evaluate("document.documentElement.scrollWidth") <= size["width"], 10)
        for text in texts:
            box = page.get_by_text(text).locator("visible=true").first.bounding_box()
            assert box["y"] + box["height"] <= size["height"], (text, size, box)
