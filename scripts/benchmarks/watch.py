"""What `pairing watch` costs, what it finds, and that it accuses no healthy job."""

import json
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import fmean, median

import plotly.graph_objects as go
from playwright.sync_api import sync_playwright

from pairing.report.result import result_of
from pairing.report.status import read_run
from scripts.benchmarks.convictions import ERRORS, OPERATORS, TIES
from scripts.benchmarks.runs import Ratio, Settings
from scripts.benchmarks.turns import PAIRING, in_turns
from tests.support.commands import Cluster, wait_until
from tests.support.defective_pairs import SILU
from tests.support.kernels import Defect
from tests.support.programs import program
from tests.support.watching import FOR_EVER, HEALTHY_JOBS, LIFTED, job, start_two_nodes

_STEPS_TO_FIND = {1: 200, 0.1: 2000}
_BUDGETS_PLOTTED, _RATES_PLOTTED = (1, 3, 10), (1, 0.1, 0.03)
_WIDTH = "256"
_HEALTHY_STEPS = 10_000


def _costs(settings: Settings, how: str, name: str, budget: float = 1) -> Iterator[Ratio]:
    """Two jobs of one rank run side by side, and swap cores. Under DDP each needs both cores, so they take turns."""
    loop = sys.executable, str(Path(__file__).with_name("llama_loop.py")), how, settings.device, "{out}"
    if "ddp" in how:
        loop = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2", *loop[1:]
    line = *PAIRING, "watch", "--budget", f"{budget}%", "--out", "watch", "--", *loop
    together = "ddp" not in how and settings.device == "cpu"
    contenders = [settings.contender(line, loop)] if together else list(map(settings.contender, (line, loop)))
    with in_turns(dict(enumerate(contenders)), 2 * settings.rounds):
        watched, plain = (seconds for each in contenders for seconds in each.seconds_by_command)
        own = result_of(read_run(contenders[0].folders[0].parent / "watch")[0])["overhead"]
    target = "≤ 1.02" if budget == 1 else f"{1 + budget / 200:g} to {1 + budget / 50:g}"
    yield f"a watched step at a budget of {budget}%, {name} ÷ a plain one", target, watched / plain
    yield "the same over all rounds", target, [watched.mean() / plain.mean()]
    yield "its own `overhead` ÷ its budget", "0.5 to 2", [100 * own / budget]


def eager(settings: Settings) -> Iterator[Ratio]:
    yield from _costs(settings, "plain", "eager")
    yield from _costs(settings, "plain", "eager", budget=10)


def compiled(settings: Settings) -> Iterator[Ratio]:
    return _costs(settings, "compiled", "compiled")


def under_ddp(settings: Settings) -> Iterator[Ratio]:
    yield from _costs(settings, "ddp", "under DDP")
    yield from _costs(settings, "compiled ddp", "compiled under DDP")


def grid() -> Iterator[Defect]:
    """The conviction benchmark's operators, ties and errors, at the two rates that a watch is held to."""
    for (row, op), (column, rate), (depth, tie) in product(*map(enumerate, (OPERATORS.values(), _STEPS_TO_FIND, TIES))):
        yield Defect(op, rate, ERRORS[(row + column + 2 * depth) % len(ERRORS)], tie, core=1)


@dataclass(frozen=True)
class Found:
    defect: Defect
    result: dict

    @property
    def first_hit(self) -> dict | None:
        hits = (each for each in self.result["hits"] if each["site"] == self.defect.op and each["host"] == "bad")
        return min(hits, key=lambda each: each["step"], default=None)

    @property
    def is_convicted(self) -> bool:
        culprit = self.result["culprit"]
        return bool(culprit and culprit["host"] == "bad" and self.result["attribution"]["op"] == self.defect.op)


def _has_an_outcome(folder: Path) -> bool:
    """The reproducer is not waited for."""
    text = events.read_text() if (events := folder / "events.jsonl").exists() else ""
    return any(each in text for each in ('"outcome":"faulty"', '"outcome":"diverged"', '"event":"ended"'))


def run_case(defect: Defect, *, is_alone: bool, budget: float = 1, steps: int | None = None) -> Found:
    """The job ends after as many steps as the first hit may take. The faulty rank computes on core 1."""
    command = job(steps or _STEPS_TO_FIND[defect.rate], "bfloat16" if defect.tie == "dtype" else "")
    command = "sh", "-c", 'exec taskset -c "${RANK:-1}" "$@"', "sh", *command, *([] if is_alone else ["ddp"])
    flags, healthy = ("--budget", f"{budget}%"), {"WIDTH": _WIDTH}
    with tempfile.TemporaryDirectory() as folder, closing(Cluster(Path(folder))) as cluster:
        if is_alone:
            line = "--host", "bad", "--out", cluster.out, *flags, "--", *command
            cluster.start("bad", "watch", *line, env=healthy | defect.environment())
        else:
            start_two_nodes(cluster, flags, command, healthy, healthy | defect.environment())
        wait_until(lambda: _has_an_outcome(cluster.out), 600)
        found = Found(defect, result_of(read_run(cluster.out)[0]))
    step = found.first_hit and found.first_hit["step"]
    print(f"{defect}: {found.result['verdict']}, first hit in step {step}", file=sys.stderr, flush=True)
    return found


def print_grid(*, is_alone: bool, every: int = 1) -> None:
    outcomes = [run_case(defect, is_alone=is_alone) for defect in list(grid())[::every]]
    print("| wrong at | planted | convicted | `diverged` | healthy node accused ", end="")
    print("| step of the first hit: median (latest) | seconds from hit to conviction: median (longest) |")
    print("|---|---|---|---|---|---|---|")
    for rate in _STEPS_TO_FIND:
        listed = [each for each in outcomes if each.defect.rate == rate]
        steps = [each.first_hit["step"] for each in listed if each.first_hit] or [0]
        hits = (hit for each in listed if each.is_convicted for hit in each.result["hits"])
        seconds = [hit["seconds_to_conclude"] for hit in hits if hit["outcome"] == "faulty"] or [0]
        counts = (
            sum(each.is_convicted for each in listed),
            sum(each.result["verdict"] == "diverged" for each in listed),
            sum((each.result["culprit"] or {}).get("host") == "good" for each in listed),
        )
        figures = *counts, f"{median(steps):,.0f} ({max(steps):,})", f"{median(seconds):.0f} ({max(seconds):.0f})"
        print(f"| {rate:.0%} of its calls | {len(listed)} | {' | '.join(map(str, figures))} |")


def _steps_to_a_hit(rate: float, budget: float) -> int:
    found = run_case(Defect(SILU, rate), is_alone=True, budget=budget, steps=200 if rate == 1 else FOR_EVER)
    return found.first_hit["step"]


def plot_first_hits(path: Path, repeats: int = 3) -> None:
    """Of one pointwise kernel of the grid's job, on a lone host."""
    cases = product(_BUDGETS_PLOTTED, _RATES_PLOTTED)
    _plot(path, {(budget, rate): [_steps_to_a_hit(rate, budget) for _ in range(repeats)] for budget, rate in cases})


def _plot(path: Path, steps: dict[tuple[float, float], list[int]]) -> None:
    """A point for each run, and a line through the means."""
    figure = go.Figure()
    for budget, colour, shift in zip(_BUDGETS_PLOTTED, ("#0b5fa5", "#a04a00", "#0a6b50"), (0.95, 1, 1.05), strict=True):
        rates, runs = [rate * shift for rate in _RATES_PLOTTED], [steps[budget, rate] for rate in _RATES_PLOTTED]
        figure.add_scatter(
            x=rates, y=list(map(fmean, runs)), mode="lines", line_color=colour, name=f"--budget {budget}%"
        )
        x, y = zip(*((rate, step) for rate, each in zip(rates, runs, strict=True) for step in each), strict=True)
        figure.add_scatter(x=x, y=y, mode="markers", marker_color=colour, opacity=0.6, showlegend=False)
    title = f"share of {SILU}'s calls that are wrong"
    figure.update_xaxes(type="log", title=title, tickformat=".0%", tickvals=_RATES_PLOTTED)
    figure.update_yaxes(type="log", title="step of the first hit", dtick=1)
    figure.update_layout(template="plotly_white", width=720, height=400, margin={"t": 20})
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program("chromium")).new_page()
        page.set_content(figure.to_html(config={"staticPlot": True}))
        page.locator(".plotly-graph-div").screenshot(path=path)


def print_healthy() -> None:
    steps, totals = -(-_HEALTHY_STEPS // len(HEALTHY_JOBS)), Counter()
    for kinds in HEALTHY_JOBS:
        with tempfile.TemporaryDirectory() as folder:
            line = *PAIRING, "watch", "--json", *LIFTED, "--", *job(steps, kinds)
            result = json.loads(subprocess.run(line, cwd=folder, capture_output=True).stdout)
        checks, hits = sum(each["runs"] for each in result["checks"].values()), result["hits"]
        totals.update(steps=result["steps"], checks=checks, verdicts=bool(result["verdict"]), hits=len(hits))
        said = [f"{each['site']}: {each['outcome']}" for each in hits]
        print(
            f"{kinds}: {result['verdict']}, {result['steps']} steps, {checks} checks",
            *said,
            file=sys.stderr,
            flush=True,
        )
    print(", ".join(f"{number:,} {name}" for name, number in totals.items()))
