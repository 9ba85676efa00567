"""A pair or a sweep as one Slurm job."""

import math
import os
import re
import secrets
import shlex
import subprocess
import sys
import time
from argparse import ArgumentParser
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import and_, or_
from pathlib import Path

from pairing.config.comparison import Comparison
from pairing.config.job import Job
from pairing.config.network import MAX_NODES, NODE_NAME, Address, Security
from pairing.config.options import as_flags
from pairing.config.secrets import TOKEN_VARIABLE
from pairing.errors import UsageError, file_errors
from pairing.probe.keys import Role

# Not NOT_RESPONDING, which a node is for a moment after it is resumed, nor POWERED_DOWN, from which Slurm wakes it.
_UNAVAILABLE = re.compile(r"\b(DRAIN|DOWN|FAIL|INVAL|FUTURE)")
# An entry of a node's Gres, such as gpu:h100:8(S:0-1). Slurm gives these to no step that does not ask for them.
_ACCELERATORS = re.compile(r"(?:^|,)([ghintx]pu|neuron\w*)(?::[^:,(]+)*?(?::(\d+))?(?=\(|,|$)")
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


def expand_host_list(host_list: str) -> tuple[str, ...]:
    """Slurm's own syntax, such as node-[01-64], as Slurm itself reads it."""
    for first, last in re.findall(r"(\d+)-(\d+)(?=[],])", host_list):
        if len(last) > 18 or int(last) - int(first) >= MAX_NODES:
            raise UsageError(f"--nodes {host_list[:80]} is over the limit of {MAX_NODES:,} nodes")
    if "[" in host_list and not host_list.startswith("-"):
        host_list = _slurm("scontrol", "show", "hostnames", host_list)
    return tuple(dict.fromkeys(host_list.replace(",", " ").split()))


@dataclass(frozen=True)
class SlurmJob:
    nodes: dict[str, Role | None]
    """The first also runs the coordinator. In a sweep none has a role."""
    job: Comparison
    out: Path
    command: Sequence[str] = ()
    coordinator_flags: Sequence[str] = ()
    sbatch_options: Sequence[str] = ()
    port: int = 7411
    gres: str = ""
    """The accelerators to ask for on each node, such as gpu:8."""

    def __post_init__(self) -> None:
        for name in self.nodes:
            if not re.fullmatch(NODE_NAME, name):
                raise UsageError(f"{name!r} is not the name of one node")

    @property
    def is_sweep(self) -> bool:
        return not any(self.nodes.values())

    @property
    def first_node(self) -> str:
        return next(iter(self.nodes))

    @property
    def name(self) -> str:
        return "sweep" if self.is_sweep else list(self.nodes)[-1]

    @property
    def log_file(self) -> Path:
        return self.out.with_name(f"{self.out.name}.slurm.log")

    @property
    def minutes(self) -> int:
        """The duration, or else a minute a step, or else a day; then time to load, replay and stop."""
        steps = self.job.planned_steps if isinstance(self.job, Job) and self.job.has_rounds else self.job.step_limit
        launches = (self.job.rounds or 1) if self.command else 1
        margin = _MARGIN_MINUTES * (2 if self.is_sweep else 1)  # Its pairings come after its rounds.
        return math.ceil((self.job.duration_seconds or 60 * (steps or 1440) * launches) / 60) + margin

    def sbatch_line(self) -> list[str]:
        ours = [f"--job-name=pairing-{self.name}", f"--nodelist={','.join(self.nodes)}", f"--nodes={len(self.nodes)}"]
        ours += ["--exclusive", "--mem=0", f"--time={self.minutes}", "--no-requeue", "--export=ALL"]
        ours += [f"--gres={self.gres}"] if self.gres else []
        ours += ["--no-kill"] if self.is_sweep else []  # One node's failure must not end the others' rounds.
        output = str(self.log_file).replace("%", "%%")
        return ["sbatch", "--parsable", *ours, f"--output={output}", *self.sbatch_options]

    def script(self, coordinator_host: str) -> str:
        """The token reaches each process through its environment."""
        address = Address(coordinator_host, self.port)
        listen = address if address.is_loopback else Address("::" if ":" in address.host else "0.0.0.0", self.port)

        def srun(node: str, command: str, *arguments: str) -> str:
            place = ["srun", "--overlap", "--export=ALL", "--nodes=1", "--ntasks=1", f"--nodelist={node}"]
            place += [f"--gres={self.gres if command == 'worker' else 'none'}"] if self.gres else []
            return shlex.join([*place, sys.executable, "-m", "pairing", command, *arguments])

        def worker(node: str, role: Role | None) -> str:
            side = [f"--role={role}"] if role else []
            script = ("--", *self.command) if self.command else ()
            return srun(node, "worker", *side, f"--host={node}", f"--coordinator={address}", *script)

        workers = [f"{worker(node, role)} &" for node, role in self.nodes.items()]
        flags = [f"--listen={listen}", f"--out={self.out}", *as_flags(self.job), *self.coordinator_flags]
        coordinator = ["sweep", f"--nodes={','.join(self.nodes)}"] if self.is_sweep else ["coordinator"]
        # The workers get a moment to hear the verdict, but one that is stuck does not hold the nodes.
        ending = ["verdict=$?", 'for _ in 1 2 3 4 5; do [ -z "$(jobs -r)" ] || sleep 1; done', 'exit "$verdict"']
        return "\n".join(["#!/bin/bash", *workers, srun(self.first_node, *coordinator, *flags), *ending, ""])

    def as_shell_command(self, coordinator_host: str) -> str:
        """An argument may hold any line, so the here-document ends at a word that the script does not hold."""
        script, delimiter = self.script(coordinator_host), "SCRIPT"
        while delimiter in script:
            delimiter += "_"
        return f"{shlex.join(self.sbatch_line())} <<'{delimiter}'\n{script}{delimiter}"

    def on_these_nodes(self, *, is_resumed: bool) -> "tuple[SlurmJob, str]":
        """The job with its nodes' accelerators, and the first node's address.

        A job for a drained node would wait for ever, so that is refused.
        """
        text = _slurm("scontrol", "show", "node", ",".join(self.nodes))
        shown = {each.split()[0]: each for each in re.split(r"(?m)^NodeName=", text)[1:]}
        if unknown := [name for name in self.nodes if name not in shown]:
            raise UsageError(f"Slurm has no node {unknown[0]}")

        def fact(node: str, name: str, value: str = r"\S+") -> str:
            return found[1].strip() if (found := re.search(rf"\b{name}=({value})", shown[node])) else ""

        states = {node: state for node in self.nodes if _UNAVAILABLE.search(state := fact(node, "State"))}
        if list(states) == [self.first_node] and not self.is_sweep:
            raise UsageError(f"the reference {self.first_node} is {states[self.first_node]}; choose a healthy node")
        if states := {node: state for node, state in states.items() if self.nodes[node] is not Role.REFERENCE}:
            reasons = {node: fact(node, "Reason", r"[^\[\n]*") or "flagged" for node in states}
            raise NodeUnavailable(self._advice(states, reasons))
        accelerators = {node: accelerators_in(fact(node, "Gres")) for node in self.nodes}
        tested = [each for node, each in accelerators.items() if self.nodes[node] is not Role.REFERENCE]
        # No step gets more than the job asked for, and the job asks each node for the same.
        shared, most = reduce(and_, accelerators.values()), reduce(or_, tested)
        job = self.job if is_resumed else self._job_on(most)
        if most - shared and job.device != "cpu":
            least = next(node for node, each in accelerators.items() if most - each)
            who, whose = ("", "the others'") if self.is_sweep else ("the reference ", "the suspect's")
            raise UsageError(
                f"{who}{least} has the GRES {_as_gres(accelerators[least]) or 'none'}, "
                f"which cannot test all of {whose} {_as_gres(most)}; choose nodes of the same kind"
            )
        return replace(self._asking_for(shared), job=job), fact(self.first_node, "NodeAddr") or self.first_node

    def _asking_for(self, accelerators: Counter[str]) -> "SlurmJob":
        """Unless the user asks for others. `--gpus` counts the whole job's, and each step would ask for them all."""
        parser = ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("-G", "--gpus", nargs="?", const="")
        asked, others = parser.parse_known_args(self.sbatch_options)
        if asked.gpus is None:
            is_users_choice = any(option.startswith(("--gres=", "--gpus")) for option in others)
            return replace(self, gres="" if is_users_choice else _as_gres(accelerators))
        found = re.fullmatch(r"([^:,]+:)?(\d{1,9})", asked.gpus.strip())
        if not found or int(found[2]) % len(self.nodes):
            raise UsageError(f"--gpus={asked.gpus}: give one count that {len(self.nodes)} nodes can share equally")
        return replace(self, gres=f"gpu:{found[1] or ''}{int(found[2]) // len(self.nodes)}", sbatch_options=others)

    def _job_on(self, accelerators: Counter[str]) -> Comparison:
        """A worker that cannot see its GPUs must fail, and not test its CPU instead."""
        if self.job.device != "auto" or not accelerators:
            return self.job
        if "gpu" not in accelerators:
            raise UsageError(f"a node has the GRES {_as_gres(accelerators)}; pass --device xla, or --device cpu")
        return self.job.model_copy(update={"device": "cuda"})

    def _advice(self, states: dict[str, str], reasons: dict[str, str]) -> str:
        name, described = f"pairing-{self.name}", ", and ".join(f"{node} is {state}" for node, state in states.items())
        drain = (
            f"  scontrol update NodeName={node} State=DRAIN Reason={shlex.quote(why)}" for node, why in reasons.items()
        )
        reserve = f'ReservationName={name} Nodes={",".join(self.nodes)} Users="$USER" StartTime=now Duration=UNLIMITED'
        return "\n".join(
            [
                f"{described}, so a job for it would wait for ever. Nothing was changed.",
                "As a Slurm administrator, reserve it so that no other job lands there, then resume it:",
                f"  scontrol create reservation {reserve} Flags=IGNORE_JOBS,MAINT",
                f"  scontrol update NodeName={','.join(states)} State=RESUME",
                f"Run this launch again with --sbatch=--reservation={name}. Afterwards, drain it again:",
                *drain,
                f"  scontrol delete ReservationName={name}",
            ]
        )

    def submit(self, coordinator_host: str) -> str:
        # The user's own token also opens the live page.
        script, token = self.script(coordinator_host), Security().token() or secrets.token_urlsafe()
        with file_errors(f"--out {self.out}"):
            self.out.parent.mkdir(parents=True, exist_ok=True)
        return _slurm(*self.sbatch_line(), script=script, token=token).strip().partition(";")[0]


def follow(job_id: str, on_change: Callable[[str], object]) -> None:
    """Returns when the job has left the queue. It outwaits a controller that does not answer."""
    query, seen = ["squeue", "--noheader", "--format=%T %R", "--jobs", job_id], None
    while True:
        done = subprocess.run(query, capture_output=True, text=True)
        state = done.stdout.strip()
        if not state and (not done.returncode or "Invalid job id" in done.stderr):
            return
        if state and state != seen:
            on_change(seen := state)
        time.sleep(_POLL_SECONDS)
