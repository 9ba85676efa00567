"""`pairing run`, `pairing train` and `pairing coordinator`"""

import sys

from pairing.cli.flags import (
    JOB,
    OUTPUT,
    SECURITY,
    SERVER,
    ConfigFlag,
    JobFlags,
    OutputFlags,
    OutputOptions,
    SecurityFlags,
    ServerFlags,
    UserCommand,
)
from pairing.config.comparison import Comparison
from pairing.config.job import Job
from pairing.config.network import DEFAULT_ADDRESS, ServerOptions, listening_address
from pairing.config.presets import with_config
from pairing.store.kinds import RunKind


def run_here(
    asked: Comparison, server: ServerOptions, output: OutputOptions, command: tuple[str, ...], *, is_pair: bool
) -> int:
    from pairing.cli import terminal
    from pairing.pair.coordinator.resuming import job_to_run
    from pairing.pair.local import run_locally
    from pairing.store.events import Started

    asked, kind = job_to_run(asked, server.resume), RunKind.PAIR if is_pair else RunKind.TRAIN
    job = terminal.preflight(asked, command, kind, most_launches=2 * (3 + asked.reruns))
    started = Started(job=job, kind=kind, command_line=tuple(sys.argv[1:]))
    journal = run_locally(started, server, output.out, terminal.progress, worker_flags=("--", *command))
    return terminal.conclude(journal, output)


def run(
    *,
    flags: JobFlags = JOB,
    config: ConfigFlag = None,
    server: ServerFlags = SERVER,
    output: OutputFlags = OUTPUT,
    command: UserCommand = (),
) -> int:
    """Run a coordinator and both workers on this machine. With `-- COMMAND`, pair that training script."""
    return run_here(with_config(flags.given(), config), server, output, command, is_pair=True)


def train(
    *, flags: JobFlags = JOB, config: ConfigFlag = None, server: ServerFlags = SERVER, output: OutputFlags = OUTPUT
) -> int:
    """Run the same job unpaired: the baseline, with the same losses and final digest."""
    return run_here(with_config(flags.given(), config), server, output, (), is_pair=False)


def coordinator(
    *,
    listen: str = DEFAULT_ADDRESS,
    no_token: bool = False,
    flags: JobFlags = JOB,
    config: ConfigFlag = None,
    server: ServerFlags = SERVER,
    security: SecurityFlags = SECURITY,
    output: OutputFlags = OUTPUT,
) -> int:
    """Run the coordinator alone. It hands the job to two workers, which may start before or after it.

    Args:
        listen: HOST:PORT for the workers to connect to. Off loopback it needs a token.
        no_token: Listen off loopback without a token. Whoever reaches the port can then read and overwrite weights.
    """
    from pairing.builtin.job_workload import BuiltIn
    from pairing.cli import terminal
    from pairing.pair.coordinator.resuming import job_to_run
    from pairing.pair.coordinator.server import Coordinator
    from pairing.store.events import Started
    from pairing.store.workloads import Workload

    terminal.configure_logs()
    job = job_to_run(with_config(flags.given(), config), server.resume)
    # With none of the built-in job's options, the workers may yet bring a command.
    job = (BuiltIn if isinstance(job, Job) else Workload).accept(job, RunKind.PAIR)
    address, token = listening_address(listen, security, no_token)
    started = Started(job=job, command_line=tuple(sys.argv[1:]))
    journal = Coordinator(started, server, address, token, output.out, security).run(terminal.progress)
    return terminal.conclude(journal, output)
