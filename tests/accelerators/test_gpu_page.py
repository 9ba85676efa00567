"""The page of a sweep of GPUs, in a browser."""

import pytest

from tests.support.commands import BRIEF, inject, pairing
from tests.support.devices import NUM_GPUS

browser = pytest.importorskip("tests.support.browser")
page, expect = browser.page, browser.expect


@pytest.mark.extended
@pytest.mark.skipif(NUM_GPUS < 2, reason="needs two GPUs, or the stand-in")
def test_the_card_and_the_tiles_name_the_bad_gpu(model, tmp_path, page):
    job = ("--model", model, "--init", "random", "--seq-len", "8", "--rounds", "2", *BRIEF)
    fault = inject("site=layers.0.mlp,step=2,bit=6,node=1")
    bad, good = pairing("sweep", *job, *fault, out=tmp_path, env={"CUDA_VISIBLE_DEVICES": "0,1"}).result["nodes"]
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.get_by_text(f"The evidence against {bad['host']} GPU 1")).to_be_visible()
    page.locator("#bad-nodes a").click()
    expect(page.locator("#tiles .culprit")).to_contain_text(f"{bad['host']} GPU 1{bad['devices'][0]}")
    expect(page.locator("#tiles > :not(.culprit)").first).to_contain_text(f"{good['host']} GPU 0{good['devices'][0]}")
