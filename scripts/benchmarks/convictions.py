"""How many defective kernels one command convicts. Each is planted underneath torch, on one side of a real pair."""

import random
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import median

from pairing.config.comparison import EXACT_MODES, Mode
from tests.support import defective_pairs as pairs
from tests.support.commands import Cluster
from tests.support.kernels import Defect

OPERATORS = {
    "matmul": pairs.MM,
    "pointwise": pairs.SILU,
    "softmax": pairs.SOFTMAX,
    "attention": pairs.ATTENTION,
    "backward": pairs.BACKWARD,
    "optimizer": pairs.OPTIMIZER,
}
RATES = (1, 0.5, 0.01, 0.001)
TIES = ("position", "lane", "values", "dtype", "core")
ERRORS = ("lowest", "mantissa", "exponent", "sign", "zero", "nan")
_STEPS = 3000


@dataclass(frozen=True)
class Case:
    defect: Defect
    role: str
    mode: Mode
    is_script: bool

    @property
    def needs_a_third_device(self) -> bool:
        return (self.defect.rate, self.defect.error, self.defect.tie) == (1, "lowest", "values")


@dataclass(frozen=True)
class Outcome:
    case: Case
    has_struck: bool
    accused: str | None
    has_reproducer: bool
    """And the right operator. The reproducer exits 1 with the defect, and 0 without."""
    seconds: float


def grid() -> Iterator[Case]:
    """Every operator, rate and tie together. Each operator meets every error; side, mode and workload are drawn."""
    rng = random.Random(0)
    for (row, op), (column, rate), (depth, tie) in product(*map(enumerate, (OPERATORS.values(), RATES, TIES))):
        defect = Defect(op, rate, ERRORS[(row + column + 2 * depth) % len(ERRORS)], tie, core=rng.randrange(2))
        # The built-in job has no softmax of its own, and its optimizer is always in float32.
        is_script = rng.random() < 0.15 or op == pairs.SOFTMAX or (op, tie) == (pairs.OPTIMIZER, "dtype")
        yield Case(defect, rng.choice(pairs.ROLES), rng.choice(EXACT_MODES), is_script)


@contextmanager
def _cluster() -> Iterator[Cluster]:
    with tempfile.TemporaryDirectory() as folder, closing(Cluster(Path(folder))) as cluster:
        yield cluster


def run_case(case: Case) -> Outcome:
    dtype, flags = "bfloat16" if case.defect.tie == "dtype" else "float32", ("--fail-fast", "--mode", case.mode)
    job = ("--reruns", "2") if case.is_script else (*pairs.SMALL_JOB, "--dtype", dtype, "--steps", _STEPS)
    command = pairs.script(dtype, _STEPS) if case.is_script else ()
    with _cluster() as cluster:
        began = time.monotonic()
        run, _ = pairs.run_pair(cluster, (*flags, *job), command, **{case.role: case.defect.environment()})
        seconds, result = time.monotonic() - began, run.result
        first, folder = result["first_divergence"], result["reproducer"]
        codes = folder and [
            pairs.run_reproducer(run.folder / folder, defect=each).returncode for each in (case.defect, None)
        ]
    accused = result["culprit"] and result["culprit"]["role"]
    outcome = Outcome(case, bool(first), accused, codes == [1, 0] and first["op"] == case.defect.op, seconds)
    remark = "" if outcome.has_reproducer else f" {result['reason']} {(result['attribution'] or {}).get('obstacle')}"
    if "Traceback" in run.stderr:
        remark += f"\n{run.stderr}"
    print(f"{case}: {result['verdict']} in {seconds:.0f} s{remark}", file=sys.stderr, flush=True)
    return outcome


def _row(name: str, outcomes: list[Outcome]) -> str:
    struck = [each for each in outcomes if each.has_struck]
    convicted = sum(each.accused == each.case.role for each in struck)
    shares = (f"{n} ({n / max(len(struck), 1):.0%})" for n in (convicted, sum(each.has_reproducer for each in struck)))
    innocent, seconds = (
        sum(each.accused not in (None, each.case.role) for each in outcomes),
        [each.seconds for each in struck],
    )
    time_taken = f"{median(seconds):.0f} ({max(seconds):.0f})" if seconds else "–"
    return f"| {name} | {len(outcomes)} | {len(struck)} | {' | '.join(shares)} | {innocent} | {time_taken} |"


def print_tables() -> None:
    outcomes = list(map(run_case, grid()))
    usual = [each for each in outcomes if not each.case.needs_a_third_device]
    print("| faults | planted | struck | convicted | right operator and a working reproducer ", end="")
    print("| healthy side accused | seconds: median (longest) |\n|---|---|---|---|---|---|---|")
    print(_row("**all, but the last row**", usual))
    for name, op in OPERATORS.items():
        print(_row(name, [each for each in usual if each.case.defect.op == op]))
    for rate in RATES:
        print(_row(f"at a rate of {rate}", [each for each in usual if each.case.defect.rate == rate]))
    print(_row("in a script", [each for each in usual if each.case.is_script]))
    apart = [each for each in outcomes if each.case.needs_a_third_device]
    print(_row("the lowest bit, at every call, tied to the value", apart))

    print("\n| control | verdict | accused |\n|---|---|---|")
    for name, (flags, command, environments) in pairs.CONTROLS.items():
        with _cluster() as cluster:
            result = pairs.run_pair(cluster, flags, command, **environments)[0].result
        print(
            f"| {name} | `{result['verdict']}` | {result['culprit']['role'] if result['culprit'] else 'nobody'} |",
            flush=True,
        )
