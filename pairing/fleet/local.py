"""A coordinator and its workers, all on this machine."""

import os
import secrets
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from pairing.config.job import Job
from pairing.config.network import Address, Security, ServerOptions
from pairing.config.secrets import TOKEN_VARIABLE
from pairing.coordinator.server import Check, Coordinator, RunContext
from pairing.errors import Failure
from pairing.hardware.inventory import usable_cores, visible_gpus
from pairing.probe.keys import Role
from pairing.process import Child, describe_exit
from pairing.store.events import Failed, Started
from pairing.store.folder import Journal


def run_locally(
    started: Started, server: ServerOptions, out: Path | None, *contexts: RunContext, worker_flags: Sequence[str] = ()
) -> Journal:
    # Other users of this machine can reach its loopback too.
    token = Security().token() or ("" if server.http_token else secrets.token_urlsafe())
    coordinator = Coordinator(started, server, Address("127.0.0.1", 0), token, out)
    return coordinator.run(partial(_workers, token, worker_flags), *contexts)


@contextmanager
def _workers(token: str, arguments: Sequence[str], journal: Journal, address: Address) -> Iterator[Check]:
    with ExitStack() as stack:
        workers = {}
        for role in journal.state.kind.roles:
            command = [sys.executable, "-P", "-m", "pairing", "worker", "--role", role, "--coordinator", str(address)]
            log = stack.enter_context((journal.folder.logs / f"{role}.log").open("ab"))
            gpus, cores = devices_of(role, journal.state.job) if journal.state.is_pair else ({}, [])
            environment = {**os.environ, **gpus, TOKEN_VARIABLE: token}
            workers[role] = stack.enter_context(Child([*command, "--wait", "20s", *arguments], environment, log))
            if cores:  # Its threads and ranks start later, and inherit them.
                os.sched_setaffinity(workers[role].pid, cores)

        def check() -> Failed | None:
            for role, worker in workers.items():
                if (code := worker.poll()) is not None:
                    return Failed(failure=Failure.KILLED, role=role, detail=f"worker {describe_exit(code)}")
            return None

        yield check
        for worker in workers.values():
            with suppress(subprocess.TimeoutExpired):
                worker.wait(timeout=1)


def devices_of(role: Role, job: Job) -> tuple[dict[str, str], list[int]]:
    """A side's own GPUs, as an environment, or its own cores. A fault that both sides share cannot show."""
    if job.device in ("auto", "cuda") and (gpus := visible_gpus()):
        # The suspect counts from the middle. A job that takes more than half still has no rank on its peer's GPU.
        first = len(gpus) // 2 if role is Role.SUSPECT else 0
        return {"CUDA_VISIBLE_DEVICES": ",".join(gpus[first:] + gpus[:first])}, []
    half = len(cores := usable_cores()) // 2
    # XLA's CPU device splits its sums by the number of cores, so fewer would give other bits.
    if job.device == "xla" or not hasattr(os, "sched_setaffinity") or not 0 < job.num_ranks * job.threads <= half:
        return {}, []
    return {}, cores[half : 2 * half] if role is Role.SUSPECT else cores[:half]
