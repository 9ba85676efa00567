"""What checking a script takes: launches for each kind of cause, and memory."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from scripts.benchmarks.runs import Ratio, Settings
from scripts.benchmarks.turns import PAIRING
from tests.support.programs import SCRIPTS

_VARIED = ("--vary", "VARIED=a,b")
# By kind of cause: the flags, the script and its mistake.
_MISTAKES = {
    "unseeded-torch": ((), "flawed.py", "torch"),
    "unseeded-torch, seeded late": ((), "flawed.py", "late"),
    "unseeded-python": ((), "flawed.py", "python"),
    "unseeded-numpy": ((), "flawed.py", "numpy"),
    "leftover-state": ((), "flawed.py", "leftover"),
    "hash-order": ((), "flawed.py", "hash"),
    "data": ((), "flawed.py", "data"),
    "uninitialized-memory": ((), "flawed.py", "memory"),
    "nondeterministic-op": (("--runs", "20"), "flawed.py", "accumulate"),
    "nondeterministic-op, outside torch's operators": ((), "flawed.py", "operator"),
    "threads": (("--vary", "OMP_NUM_THREADS=1,2"), "flawed.py", "threads"),
    "clock-seed": ((), "trainer.py", "clock"),
    "generator-state": (_VARIED, "trainer.py", "evaluation"),
    "arrival-order": (_VARIED, "trainer.py", "reordered"),
    "recomputation": (_VARIED, "trainer.py", "recomputed"),
}
_ENDLESS = """import torch
torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(4)))
optimizer = torch.optim.AdamW(model.parameters())
while True:
    model(torch.randn(8)).sum().backward()
    optimizer.step()"""


def launches(_: Settings) -> Iterator[Ratio]:
    for kind, (flags, script, mistake) in _MISTAKES.items():
        with tempfile.TemporaryDirectory() as folder:
            line = [
                *PAIRING,
                "check",
                "--json",
                "--out",
                "run",
                *flags,
                "--",
                sys.executable,
                SCRIPTS / script,
                mistake,
            ]
            cause = json.loads(subprocess.run(line, cwd=folder, capture_output=True).stdout)["cause"]
            found = (
                kind if (cause["kind"], cause["confirmed"]) == (kind.partition(",")[0], True) else f"{kind}, NOT FOUND"
            )
            target = "≤ 4" if kind.startswith("unseeded") else "≤ 8"
            yield f"launches in all to confirm {found}", target, [len(list(Path(folder, "run/logs").iterdir()))]


def memory(_: Settings) -> Iterator[Ratio]:
    def peak(steps: int) -> int:
        with tempfile.TemporaryDirectory() as folder:
            line = [*PAIRING, "check", "--steps", str(steps), "--", sys.executable, "-c", _ENDLESS]
            return os.wait4(
                subprocess.Popen(line, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL).pid, 0
            )[2].ru_maxrss

    yield "peak memory of a check of 5,000 steps ÷ one of 500", "about 1", [peak(5000) / peak(500)]
