"""A coordinator and its workers, all on this machine."""

import os
import secrets
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pairing.config.comparison import Comparison
from pairing.config.job import Job
from pairing.config.network import Address, Security, ServerOptions
from pairing.config.secrets import TOKEN_VARIABLE
from pairing.errors import Failure
from pairing.hardware.inventory import usable_cores, visible_gpus
from pairing.pair.coordinator.runs import Check
from pairing.pair.coordinator.server import Coordinator, RunContext
from pairing.probe.keys import Role
from pairing.process import Child, describe_exit
from pairing.store.events import Failed, Started
from pairing.store.folder import Journal
from pairing.store.kinds import RunKind


@dataclass(frozen=True)
class LocalWorker:
    name: str
    flags: Sequence[str]
    variables: dict[str, str]
    cores: list[int]
    role: Role = Role.SUSPECT
    node: int | None = None
    """Its place in a sweep."""


def run_locally(
    started: Started, server: ServerOptions, out: Path | None, *contexts: RunContext, worker_flags: Sequence[str] = ()
) -> Journal:
    workers = []
    for role in started.roles:
        variables, cores = devices_of(role, started.job) if started.kind is RunKind.PAIR else ({}, [])
        workers.append(LocalWorker(role, ["--role", role, *worker_flags], variables, cores, role))
    coordinator = local_coordinator(started, server, out)
    return coordinator.run(partial(running_workers, coordinator.token, workers), *contexts)


def local_coordinator(started: Started, server: ServerOptions, out: Path | None) -> Coordinator:
    # Other users of this machine can reach its loopback too.
    token = Security().token() or ("" if server.http_token else secrets.token_urlsafe())
    return Coordinator(started, server, Address("127.0.0.1", 0), token, out)


@contextmanager
def running_workers(token: str, workers: Iterable[LocalWorker], journal: Journal, address: Address) -> Iterator[Check]:
    with ExitStack() as stack:
        children = {}
        for worker in workers:
            command = [sys.executable, "-P", "-m", "pairing", "worker", "--coordinator", str(address), "--wait", "20s"]
            log = stack.enter_context((journal.folder.logs / f"{worker.name.replace(' ', '-')}.log").open("ab"))
            environment = {**os.environ, **worker.variables, TOKEN_VARIABLE: token}
            children[child := stack.enter_context(Child([*command, *worker.flags], environment, log))] = worker
            if worker.cores:  # Its threads and ranks start later, and inherit them.
                os.sched_setaffinity(child.pid, worker.cores)

        def check() -> Failed | None:
            for child in children:
                if (code := child.poll()) is not None:
                    dead, detail = children.pop(child), f"worker {describe_exit(code)}"
                    return Failed(failure=Failure.KILLED, role=dead.role, rank=dead.node, detail=detail)
            return None

        yield check
        for child in children:
            with suppress(subprocess.TimeoutExpired):
                child.wait(timeout=1)


def devices_of(role: Role, job: Comparison) -> tuple[dict[str, str], list[int]]:
    """A side's own GPUs, as an environment, or its own cores. A fault that both sides share cannot show."""
    if job.device in ("auto", "cuda") and (gpus := visible_gpus()):
        # The suspect counts from the middle. A job that takes more than half still has no rank on its peer's GPU.
        first = len(gpus) // 2 if role is Role.SUSPECT else 0
        return {"CUDA_VISIBLE_DEVICES": ",".join(gpus[first:] + gpus[:first])}, []
    half = len(cores := usable_cores()) // 2
    needed = job.num_ranks * job.threads if isinstance(job, Job) else 1
    # XLA's CPU device splits its sums by the number of cores, so fewer would give other bits.
    if job.device == "xla" or not hasattr(os, "sched_setaffinity") or not 0 < needed <= half:
        return {}, []
    return {}, cores[half : 2 * half] if role is Role.SUSPECT else cores[:half]
