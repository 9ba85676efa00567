"""A coordinator and its workers, all on this machine."""

import os
import secrets
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from pairing.coordinator.options import Hosting
from pairing.coordinator.server import Check, Companion, Coordinator
from pairing.job.placement import Placement, placement_of
from pairing.protocol.security import Security
from pairing.protocol.wire import TOKEN_VARIABLE, Address
from pairing.results.events import Failed, Failure, Started
from pairing.results.journal import Journal
from pairing.worker.child import Child, describe_exit


def run_locally(
    started: Started,
    hosting: Hosting,
    out: Path | None,
    *companions: Companion,
    worker_arguments: Sequence[str] = (),
) -> Journal:
    # Other users of this machine can reach its loopback too.
    token = Security().token() or ("" if hosting.http_token else secrets.token_urlsafe())
    coordinator = Coordinator(started, hosting, Address("127.0.0.1", 0), token, out)
    return coordinator.run(partial(_workers, token, worker_arguments), *companions)


@contextmanager
def _workers(token: str, arguments: Sequence[str], journal: Journal, address: Address) -> Iterator[Check]:
    with ExitStack() as stack:
        workers = {}
        for role in journal.state.started.roles:
            command = [
                sys.executable,
                "-P",
                "-m",
                "pairing",
                "worker",
                "--role",
                role,
                "--coordinator",
                str(address),
            ]
            log = stack.enter_context((journal.folder.logs / f"{role}.log").open("ab"))
            placement = placement_of(role, journal.state.job) if journal.state.paired else Placement()
            environment = {**os.environ, **placement.environment, TOKEN_VARIABLE: token}
            workers[role] = stack.enter_context(Child([*command, "--wait", "20s", *arguments], environment, log))
            if placement.cores:  # Its threads and ranks start later, and inherit them.
                os.sched_setaffinity(workers[role].pid, placement.cores)

        def check() -> Failed | None:
            for role, worker in workers.items():
                if (code := worker.poll()) is not None:
                    return Failed(failure=Failure.KILLED, role=role, detail=f"worker {describe_exit(code)}")
            return None

        yield check
        for worker in workers.values():
            with suppress(subprocess.TimeoutExpired):
                worker.wait(timeout=1)
