"""`pairing run`, `pairing train` and `pairing coordinator`"""

import sys

from pairing.cli.flags import RUN, SECURITY, RunFlags, SecurityFlags, UserCommand
from pairing.config.comparison import Mode
from pairing.config.network import DEFAULT_ADDRESS, listening_address
from pairing.store.events import Started
from pairing.store.kinds import RunKind


def run(*, flags: RunFlags = RUN, command: UserCommand = ()) -> int:
    """Run a coordinator and both workers on this machine. With `-- COMMAND`, pair that training script."""
    return _run_here(RunKind.PAIR, flags, command)


def train(*, flags: RunFlags = RUN) -> int:
    """Run the same job unpaired: the baseline, with the same losses and final digest."""
    return _run_here(RunKind.TRAIN, flags, ())


def _run_here(kind: RunKind, flags: RunFlags, command: tuple[str, ...]) -> int:
    from pairing.cli import terminal
    from pairing.pair.coordinator.resuming import job_to_run
    from pairing.pair.local import run_locally

    asked = job_to_run(flags.asked(), flags.server.resume)
    job = terminal.preflight(asked, command, kind, most_launches=2 * (3 + asked.reruns))
    started = Started(job=job, kind=kind, command_line=tuple(sys.argv[1:]))
    journal = run_locally(started, flags.server, flags.output.out, terminal.progress, worker_flags=("--", *command))
    return terminal.conclude(journal, flags.output)


def coordinator(
    *, listen: str = DEFAULT_ADDRESS, no_token: bool = False, flags: RunFlags = RUN, security: SecurityFlags = SECURITY
) -> int:
    """Run the coordinator alone. It hands the job to two workers, which may start before or after it.

    Args:
        listen: HOST:PORT for the workers to connect to. Off loopback it needs a token.
        no_token: Listen off loopback without a token. Whoever reaches the port can then read and overwrite weights.
    """
    from pairing.builtin.job_workload import accept_before_workers_join
    from pairing.cli import terminal
    from pairing.pair.coordinator.resuming import job_to_run
    from pairing.pair.coordinator.server import Coordinator

    terminal.configure_logs()
    job = job_to_run(flags.asked(), flags.server.resume)
    kind = RunKind.DIFF if job.mode is Mode.DIFF else RunKind.PAIR
    job = accept_before_workers_join(job, kind)
    address, token = listening_address(listen, security, no_token)
    started = Started(job=job, kind=kind, command_line=tuple(sys.argv[1:]))
    journal = Coordinator(started, flags.server, address, token, flags.output.out, security).run(terminal.progress)
    return terminal.conclude(journal, flags.output)
