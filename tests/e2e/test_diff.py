"""`pairing diff`, with real processes."""

import csv
import shlex
import sys
from xml.etree import ElementTree

import pytest
from playwright.sync_api import expect

from tests.support.browser import open_report
from tests.support.changes import Change
from tests.support.commands import pairing
from tests.support.programs import SCRIPTS
from tests.support.watching import job

CHANGED = sys.executable, SCRIPTS / "changed.py", "convnet"
AVERAGING = """
import copy, sys, torch
torch.manual_seed(0)
model = torch.nn.Linear(16, 16)
average, optimizer = copy.deepcopy(model).requires_grad_(False), torch.optim.SGD(model.parameters(), 0.1)
for _ in range(5):
    model(torch.randn(4, 16)).square().mean().backward()
    optimizer.step()
    if sys.argv[1:]:
        average.weight.lerp_(model.weight.detach(), float(sys.argv[1]))
    else:
        average.weight.mul_(0.99).add_(model.weight.detach(), alpha=0.01)
"""


def diff(folder, change, *flags, **how):
    return pairing("diff", *flags, *change.commands(), out=folder / "run", cwd=folder, **how)


def test_a_bug_is_shown_in_every_view_and_accuses_no_device(tmp_path, page):
    change, junit = Change("convnet", "epsilon channels-last hunter2"), tmp_path / "junit.xml"
    run = diff(tmp_path, change, "--junit", junit, env={"PAIRING_STATE_DIR": str(tmp_path)})
    assert (run.code, run.first) == (10, (1, 0, "forward", "blocks.1.norm")) and "eps=0.001" in run.stdout
    assert ElementTree.parse(junit).find(".//failure").get("type") == "diverged"
    assert not (tmp_path / "faulty").exists() and "No run there has tested" in pairing("history", run.folder).stdout
    assert pairing("status", run.folder).code == 10

    assert pairing("report", run.folder, "--csv", "--bundle", "--ocp").code == 0
    rows = list(csv.DictReader((run.folder / "csv" / "ratios.csv").open(encoding="utf-8-sig")))
    of_the_site = [float(row["ratio"]) for row in rows if (row["phase"], row["site"]) == run.first[2:]]
    assert len(of_the_site) == 3 and max(of_the_site) == run.result["ratios"]["forward"]["blocks.1.norm"]
    assert not [path for path in run.folder.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]

    open_report(page, run.folder)
    expect(page.locator("#answer")).to_contain_text("forward blocks.1.norm")
    expect(page.locator("#ratio-plot .point").first).to_be_visible()
    expect(page.locator("#plots h2:visible")).to_have_text(["Error by layer"])
    points = page.evaluate("(({x, y}) => x.map((each, i) => [Math.round(each), y[i]]))(byId('ratio-plot').data[0])")
    assert {layer for layer, ratio in points if ratio > 10} == {1} and not page.problems


@pytest.mark.parametrize("change", [Change("convnet", "compiled"), Change("convnet", "autocast", "compiled")], ids=str)
def test_compiled_code_is_compared_at_its_edges(tmp_path, change):
    run = diff(tmp_path, change, "--steps", "2")
    assert run.code == 0 and run.stdout.startswith("WITHIN-ROUNDING")
    assert list(run.result["ratios"]["forward"]) == ["ConvNet", "loss"] and run.result["not_compared"]["share"] > 0.1


def test_a_gradient_that_is_not_averaged_is_a_constant_factor(tmp_path):
    first = diff(tmp_path, Change("convnet", "summed", "averaged"), "--steps", "1").result["first_divergence"]
    assert (first["phase"], first["ranks"], first["pattern"]) == ("reduced", [0, 1], "a constant factor of 2")


@pytest.mark.parametrize("kinds", ["fsdp", "pipeline", "trainer", "autocast float16 dropout"])
def test_a_real_job_on_other_kernels_is_within_rounding(tmp_path, kinds):
    """Those also draw slightly other weights from the same seed."""
    command = shlex.join(job(10, kinds))
    run = pairing("diff", "--steps", "2", command, f"ATEN_CPU_CAPABILITY=default {command}", out=tmp_path / "run")
    assert run.code == 0 and max(run.result["ratios"]["forward"].values()) > 0, run.stdout


@pytest.mark.parametrize(("weight", "code"), [("0.01", 0), ("0.99", 10)])
def test_an_average_of_the_weights_that_is_never_called_is_compared(tmp_path, weight, code):
    (tmp_path / "train.py").write_text(AVERAGING)
    run = pairing("diff", "python train.py", f"python train.py {weight}", out=tmp_path / "run", cwd=tmp_path)
    assert run.code == code and any("(copy)" in site for site in run.result["ratios"]["update"])


def test_two_workers_each_bring_their_own_command(cluster, page):
    cluster.coordinator("--mode", "diff")
    cluster.worker("reference", "--", *CHANGED)
    cluster.worker("suspect", "--", *CHANGED, env={"ATEN_CPU_CAPABILITY": "default"})
    runs = [cluster.finish(each) for each in ("coordinator", "reference", "suspect")]
    assert [run.code for run in runs] == [0, 0, 0] and (runs[0].result["mode"], runs[0].result["steps"]) == ("diff", 3)
    assert pairing("report", cluster.out).code == 0
    open_report(page, cluster.out)
    expect(page.locator("#status")).to_have_text("Within rounding")


def test_a_command_may_set_variables_and_one_that_fails_is_named(tmp_path):
    command = shlex.join(map(str, CHANGED))
    run = pairing("diff", command, f"DEVICE='no such' {command}", out=tmp_path / "run")
    assert run.code == 14 and "The suspect's command exited" in run.stdout and "hardware" not in run.stdout
    assert "Invalid device string: 'no such'" in run.stdout


def test_loss_scales_that_differ_are_not_comparable(tmp_path):
    command = shlex.join([sys.executable, str(SCRIPTS / "watched.py"), "5"])
    run = pairing("diff", command, f"{command} autocast float16", out=tmp_path / "run")
    assert run.code == 12 and "give both the same GradScaler" in run.stdout


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (["diff", "python a.py", "X=1"], "the suspect's command is empty"),
        (["diff", "python 'a.py", "python b.py"], "the reference's command cannot be split"),
        (["diff", "cd old && python a.py", "python b.py"], "has &&, which takes a shell"),
        (["diff", "no-such-python a.py", "python b.py"], "no such program"),
        (["run", "--mode", "diff"], "run `pairing diff`"),
        (["coordinator", "--mode", "diff", "--tp", "2"], "not for the built-in job"),
        (["coordinator", "--mode", "diff", "--inject", "site=a"], "change one of its two commands"),
    ],
)
def test_what_cannot_be_diffed_is_refused_with_the_reason(tmp_path, line, problem):
    run = pairing(*line, cwd=tmp_path)
    assert run.code == 2 and problem in run.stderr and not list(tmp_path.iterdir())


@pytest.mark.extended
def test_the_advice_after_a_changed_environment_is_a_diff_that_runs(tmp_path):
    (tmp_path / "train.py").write_text(
        f"import runpy\nrunpy.run_path({str(CHANGED[1])!r})['train']('convnet', steps=2)"
    )
    line = "--trace", tmp_path / "trace", "--", "python", "train.py"
    assert pairing("record", *line, cwd=tmp_path).code == 0
    run = pairing("verify", *line, cwd=tmp_path, env={"ATEN_CPU_CAPABILITY": "default"})
    advised = shlex.split(run.stdout.splitlines()[0].partition(", run pairing ")[2])
    assert (run.code, advised) == (12, ["diff", "python train.py", "ATEN_CPU_CAPABILITY=default python train.py"])
    assert pairing(*advised, cwd=tmp_path).code == 0
