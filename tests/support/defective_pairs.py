"""Real pairs with a defective kernel, and with the software differences that must not be taken for one."""

import os
import subprocess
import sys
from dataclasses import replace

from tests.support.kernels import Defect
from tests.support.programs import SCRIPTS

ROLES = ("reference", "suspect")
SMALL_JOB = ("--seq-len", "16", "--batch-size", "2", "--device", "cpu")
MM, SILU, SOFTMAX = "aten.mm.default", "aten.silu.default", "aten._softmax.default"
BACKWARD, OPTIMIZER = "aten.silu_backward.default", "aten._fused_adamw_.default"
ATTENTION = "aten._scaled_dot_product_flash_attention_for_cpu.default"


def script(dtype="float32", steps=3):
    return "--", sys.executable, SCRIPTS / "attention.py", dtype, steps


def run_pair(cluster, flags, command=(), **environments):
    """Returns the run, with what all three processes logged, and the roles that marked their node."""
    cluster.coordinator(*flags)
    for role in ROLES:
        (home := cluster.folder / role).mkdir(exist_ok=True)
        variables = {"PAIRING_STATE_DIR": str(home)} | environments.get(role, {})
        cluster.worker(role, "--host", f"{role}-node", *command, env=variables, cwd=home)
    runs = [cluster.finish(name) for name in ("coordinator", *ROLES)]
    return replace(runs[0], stderr="".join(run.stderr for run in runs)), [
        path.parent.name for path in cluster.folder.glob("*/faulty")
    ]


def run_reproducer(folder, *arguments, defect=None):
    variables = os.environ | (defect.environment() if defect else {})
    return subprocess.run(
        [sys.executable, "repro.py", *arguments], cwd=folder, env=variables, capture_output=True, text=True
    )


def _on_both(variables):
    return dict.fromkeys(ROLES, variables)


_RACE = Defect(SILU, rate=0.5, error="lowest", tie="threads").environment() | {"THREADS": "2"}
_JOB, _RERUNS = (*SMALL_JOB, "--steps", "3"), ("--reruns", "2")
# By name: the coordinator's flags, the workers' command, and each side's environment.
CONTROLS = {
    "an operator races on both sides": (_RERUNS, script(steps=20), _on_both(_RACE)),
    "it races on one side, whose threads really run at once": (
        _RERUNS,
        script(steps=20),
        {"reference": {"THREADS": "2"}, "suspect": _RACE},
    ),
    "it races on the side that has more threads": (_RERUNS, script(steps=20), {"suspect": _RACE}),
    "another scalar setting": (_RERUNS, script(), {"suspect": {"GAIN": "1.5"}}),
    "another build of the kernels": (_JOB, (), {"suspect": {"ATEN_CPU_CAPABILITY": "default"}}),
    "the same defect on both sides, at every call": (_JOB, (), _on_both(Defect(SILU).environment())),
    "the same defect on both sides, at half the calls": (_JOB, (), _on_both(Defect(SILU, rate=0.5).environment())),
}
