"""A pair as one Slurm job of two nodes."""

import math
import os
import re
import secrets
import shlex
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pairing.config.job import Job
from pairing.config.network import Address
from pairing.config.options import as_flags
from pairing.config.secrets import TOKEN_VARIABLE
from pairing.errors import UsageError, file_errors
from pairing.probe.keys import Role

# Not NOT_RESPONDING: a node is that for a moment after it has been resumed.
_UNAVAILABLE = re.compile(r"DRAIN|DOWN|FAIL|INVAL|FUTURE")
# An entry of a node's Gres, such as gpu:h100:8(S:0-1). Slurm gives these to no step that does not ask for them.
_ACCELERATORS = re.compile(r"(?:^|,)([ghintx]pu|neuron\w*)(?::[^:,(]+)*?(?::(\d+))?(?=\(|,|$)")
_ASKS_FOR_GRES = ("--gres=", "--gpus", "-G")
_MARGIN_MINUTES = 30
_POLL_SECONDS = 2


def _slurm(*command: str, script: str | None = None, token: str = "") -> str:
    with file_errors(f"{command[0]} (is Slurm installed here?)"):
        environment = os.environ | ({TOKEN_VARIABLE: token} if token else {})
        done = subprocess.run(command, input=script, capture_output=True, text=True, env=environment)
    if done.returncode:
        raise UsageError(f"{' '.join(command[:3])}: {done.stderr.strip() or done.stdout.strip()}")
    return done.stdout


def accelerators_in(gres: str) -> Counter[str]:
    """By name, summed over their types."""
    counts: Counter[str] = Counter()
    for name, count in _ACCELERATORS.findall(gres):
        counts[name] += int(count or 1)
    return +counts


def _as_gres(accelerators: Counter[str]) -> str:
    return ",".join(f"{name}:{count}" for name, count in accelerators.items())


class NodeUnavailable(UsageError):
    """Its message has several lines: the commands for the operator to run."""


@dataclass(frozen=True)
class SlurmPair:
    nodes: dict[Role, str]
    job: Job
    out: Path
    command: Sequence[str] = ()
    coordinator_flags: Sequence[str] = ()
    sbatch_options: Sequence[str] = ()
    port: int = 7411
    gres: str = ""
    """The accelerators to ask for on each node, such as gpu:8."""

    def __post_init__(self) -> None:
        for name in self.nodes.values():
            if not re.fullmatch(r"\w[\w.-]*", name):
                raise UsageError(f"{name!r} is not the name of one node")
        if len(set(self.nodes.values())) < 2:
            raise UsageError("--suspect and --reference must be different nodes")

    @property
    def log_file(self) -> Path:
        return self.out.with_name(f"{self.out.name}.slurm.log")

    @property
    def minutes(self) -> int:
        """The duration, or else a minute a step, or else a day; then time to load, replay and stop."""
        return math.ceil((self.job.duration_seconds or 60 * (self.job.steps or 1440)) / 60) + _MARGIN_MINUTES

    def sbatch_line(self) -> list[str]:
        ours = [f"--job-name=pairing-{self.nodes[Role.SUSPECT]}", f"--nodelist={','.join(self.nodes.values())}"]
        ours += ["--nodes=2", "--exclusive", "--mem=0", f"--time={self.minutes}", "--no-requeue", "--export=ALL"]
        ours += [f"--gres={self.gres}"] if self.gres else []
        output = str(self.log_file).replace("%", "%%")
        return ["sbatch", "--parsable", *ours, f"--output={output}", *self.sbatch_options]

    def script(self, reference_address: str) -> str:
        """The coordinator runs on the healthy node. The token reaches each process through its environment."""
        address = Address(reference_address, self.port)
        listen = address if address.is_loopback else Address("::" if ":" in address.host else "0.0.0.0", self.port)

        def srun(role: Role, command: str, *arguments: str) -> str:
            place = ["srun", "--overlap", "--export=ALL", "--nodes=1", "--ntasks=1", f"--nodelist={self.nodes[role]}"]
            place += [f"--gres={self.gres if command == 'worker' else 'none'}"] if self.gres else []
            return shlex.join([*place, sys.executable, "-m", "pairing", command, *arguments])

        script = ("--", *self.command) if self.command else ()
        workers = [
            srun(role, "worker", f"--role={role}", f"--host={node}", f"--coordinator={address}", *script) + " &"
            for role, node in self.nodes.items()
        ]
        flags = [f"--listen={listen}", f"--out={self.out}", *as_flags(self.job), *self.coordinator_flags]
        # The workers get a moment to hear the verdict, but one that is stuck does not hold the nodes.
        ending = ["verdict=$?", 'for _ in 1 2 3 4 5; do [ -z "$(jobs -r)" ] || sleep 1; done', 'exit "$verdict"']
        return "\n".join(["#!/bin/bash", *workers, srun(Role.REFERENCE, "coordinator", *flags), *ending, ""])

    def on_these_nodes(self, *, is_resumed: bool) -> "tuple[SlurmPair, str]":
        """The pair with its nodes' accelerators, and the reference's address.

        A job for a drained node would wait for ever, so that is refused.
        """
        shown = {role: _slurm("scontrol", "show", "node", name) for role, name in self.nodes.items()}

        def fact(role: Role, name: str, value: str = r"\S+") -> str:
            return found[1].strip() if (found := re.search(rf"\b{name}=({value})", shown[role])) else ""

        for role in reversed(Role):
            if _UNAVAILABLE.search(state := fact(role, "State")):
                if role is Role.REFERENCE:
                    raise UsageError(f"the reference {self.nodes[role]} is {state}; choose a healthy node")
                raise NodeUnavailable(self._advice(state, fact(role, "Reason", r"[^\[\n]*") or "flagged"))
        reference, suspect = (accelerators_in(fact(role, "Gres")) for role in Role)
        job = self.job if is_resumed else self._job_on(suspect)
        if suspect - reference and job.device != "cpu":
            raise UsageError(
                f"the reference {self.nodes[Role.REFERENCE]} has the GRES {_as_gres(reference) or 'none'}, "
                f"which cannot test all of the suspect's {_as_gres(suspect)}; choose a node of the same kind"
            )
        # No step gets more than the job asked for, and the job asks each node for the same.
        is_users_choice = any(option.startswith(_ASKS_FOR_GRES) for option in self.sbatch_options)
        pair = replace(self, job=job, gres="" if is_users_choice else _as_gres(reference & suspect))
        return pair, fact(Role.REFERENCE, "NodeAddr") or self.nodes[Role.REFERENCE]

    def _job_on(self, accelerators: Counter[str]) -> Job:
        """A worker that cannot see its GPUs must fail, and not test its CPU instead."""
        if self.job.device != "auto" or not accelerators:
            return self.job
        if "gpu" not in accelerators:
            raise UsageError(f"the suspect has the GRES {_as_gres(accelerators)}; pass --device xla, or --device cpu")
        return self.job.model_copy(update={"device": "cuda"})

    def _advice(self, state: str, reason: str) -> str:
        suspect, both = self.nodes[Role.SUSPECT], ",".join(self.nodes.values())
        name = f"pairing-{suspect}"
        return f"""{suspect} is {state}, so a job for it would wait for ever. Nothing was changed.
As a Slurm administrator, reserve it so that no other job lands there, then resume it:
  scontrol create reservation ReservationName={name} Nodes={both} Users="$USER" StartTime=now Duration=UNLIMITED \
Flags=IGNORE_JOBS,MAINT
  scontrol update NodeName={suspect} State=RESUME
Run this launch again with --sbatch=--reservation={name}. Afterwards, drain it again:
  scontrol update NodeName={suspect} State=DRAIN Reason={shlex.quote(reason)}
  scontrol delete ReservationName={name}"""

    def submit(self, reference_address: str) -> str:
        script = self.script(reference_address)
        with file_errors(f"--out {self.out}"):
            self.out.parent.mkdir(parents=True, exist_ok=True)
        return _slurm(*self.sbatch_line(), script=script, token=secrets.token_urlsafe()).strip().partition(";")[0]


def follow(job_id: str, on_change: Callable[[str], object]) -> None:
    """Returns when the job has left the queue. It outwaits a controller that does not answer."""
    seen = None
    while True:
        done = subprocess.run(
            ["squeue", "--noheader", "--format=%T %R", "--jobs", job_id], capture_output=True, text=True
        )
        if not done.stdout.strip() and (not done.returncode or "Invalid job id" in done.stderr):
            return
        if done.stdout.strip() not in (seen, ""):
            on_change(seen := done.stdout.strip())
        time.sleep(_POLL_SECONDS)
