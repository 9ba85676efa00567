"""Healthy nodes whose scripts differ in software alone are never accused."""

import json
import os
import random
import sys

import pytest

from tests.support.commands import BRIEF
from tests.support.programs import SCRIPTS

GENERATORS = {"torch": "torch's generator", "python": "Python's generator", "numpy": "NumPy's generator"}
# For each kind of difference: where it can lie, and what the reason must then say.
KINDS = {
    "seed": GENERATORS,
    "timer": GENERATORS,
    "cache": {"inputs": "their data differ", "labels": "labels", "table": "buffers", "weights": "weights"},
    "setting": {"scale": "module settings"},
    "library": {"version": "library (1.", "source": "module library"},
}


def seeded_differences(seed=20261226):
    """Each kind, at a random place and step, on a random side."""
    rng = random.Random(seed)
    for kind, places in KINDS.items():
        for number, where in enumerate(rng.sample(sorted(places), -(-len(places) // 2))):
            marks = [pytest.mark.extended] * bool(number)
            yield pytest.param(kind, where, rng.randrange(4), rng.choice(["reference", "suspect"]), marks=marks)


@pytest.mark.parametrize(("kind", "where", "when", "role"), list(seeded_differences()))
def test_a_software_difference_is_named_and_accuses_nobody(cluster, kind, where, when, role):
    cluster.coordinator("--reruns", "1", *BRIEF)
    for each in ("reference", "suspect"):
        (home := cluster.folder / each).mkdir()
        is_other = each == role and kind == "library"
        version = 1 if is_other and where == "version" else 0
        (home / "library.py").write_text(f"__version__ = '1.{version}'\nGAIN = {1 + is_other}\n")
        difference = {"kind": kind, "where": where, "when": when} if each == role else {}
        path = os.pathsep.join([str(home), os.environ["PYTHONPATH"]])
        env = {"DIFFERENCE": json.dumps(difference), "PYTHONPATH": path, "PAIRING_STATE_DIR": str(home)}
        cluster.worker(each, "--", sys.executable, SCRIPTS / "healthy.py", env=env, cwd=home)
    run = cluster.finish()
    assert (run.code, run.result["culprit"]) == (12 if kind == "library" else 10, None), run.stdout
    assert KINDS[kind][where] in run.result["reason"]
    assert cluster.finish(role).code == run.code and not list(cluster.folder.glob("*/faulty"))
