"""Tests Pairing on this host's GPU in under 8 minutes, and writes one report. It installs and downloads nothing."""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
_SECONDS_IN_ALL = 460
_LINES_KEPT = 150
_FAULT = "op=aten.silu.default,bit=31,probability=0.3"
_MACHINE = """
import importlib.metadata as metadata, re, tomllib
installed = {re.sub("[_.]", "-", each.name.lower()) for each in metadata.distributions() if each.name}
wanted = [*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], "hypothesis", "pytest"]
missing = [each for each in wanted if re.match(r"[\\w-]+", each)[0].replace("_", "-") not in installed]
assert not missing, f"install {missing}"
import torch
from pairing.hardware.environment import describe_machine
from pairing.hardware.gpus import gpu_kind, gpu_module
from pairing.probe.digest import notes_on_digests
assert gpu_module().is_available(), f"torch {torch.__version__} can use no GPU"
machine = describe_machine(device := torch.device(gpu_kind(), 0))
print(gpu_module().device_count(), "GPUs")
print(machine.environment, machine.software, *notes_on_digests(device), sep="\\n")
"""


class Stage(NamedTuple):
    name: str
    arguments: str
    """Python's. `{scratch}` is a folder that the stages share."""
    seconds: int
    """At least. It also gets what earlier stages have left."""
    exit_code: int = 0


STAGES = [
    Stage("the machine", shlex.join(["-c", _MACHINE]), 25),
    Stage("the tests", "-m pytest tests/accelerators -q --tb=short -p no:cacheprovider", 180),
    Stage("selftest", "-m pairing selftest", 85),
    Stage(
        "a conviction",
        f"-m pairing run --out {{scratch}}/run --inject {_FAULT} --fail-fast --attribution-budget 20s",
        60,
        exit_code=11,
    ),
    Stage("its reproducer, with no fault", "{scratch}/run/reproducer/repro.py --runs 200", 15),
    Stage("the benchmark", "-m scripts.benchmarks --device cuda --rounds 1 digests pair", 95),
]


def _run(stage: Stage, scratch: Path, seconds: float) -> tuple[str, str]:
    """Its outcome, and the end of its output."""
    line = [sys.executable, *(word.replace("{scratch}", str(scratch)) for word in shlex.split(stage.arguments))]
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    with (path := scratch / "output").open("w") as log:
        child = subprocess.Popen(line, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True)
    try:
        outcome = "ok" if (code := child.wait(seconds)) == stage.exit_code else f"FAILED with exit code {code}"
    except subprocess.TimeoutExpired:
        outcome = "FAILED: out of time"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
    return outcome, "\n".join(path.read_text(errors="replace").splitlines()[-_LINES_KEPT:])


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/test --gpu", description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    report, deadline = parser.parse_args().report, time.monotonic() + _SECONDS_IN_ALL
    outcomes, sections = [], []
    with tempfile.TemporaryDirectory(prefix="pairing-") as scratch:
        for number, stage in enumerate(STAGES, start=1):
            began = time.monotonic()
            seconds = deadline - began - sum(each.seconds for each in STAGES[number:])
            outcome, output = _run(stage, Path(scratch), seconds)
            outcomes.append(f"- {stage.name}: {outcome} ({time.monotonic() - began:.0f} s)")
            sections.append(f"## {stage.name}\n````\n{output}\n````")
            print(outcomes[-1], flush=True)
            report.write_text("\n".join(["# Pairing on a GPU", *outcomes, "", *sections, ""]))
    print(f"The report is {report.resolve()}. It names this host and its devices.")
    return int(any("FAILED" in each for each in outcomes))


if __name__ == "__main__":
    sys.exit(main())
