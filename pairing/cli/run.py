"""`pairing run`, `pairing train` and `pairing coordinator`"""

import sys

from pairing.attach.launcher import check_command
from pairing.cli import terminal
from pairing.cli.flags import (
    JOB,
    OUTPUT,
    SECURITY,
    SERVER,
    ConfigFlag,
    JobFlags,
    Output,
    OutputFlags,
    SecurityFlags,
    ServerFlags,
    UserCommand,
)
from pairing.config.address import Address
from pairing.config.job import Job
from pairing.config.preflight import check_job, check_options, check_script_options, check_without_files
from pairing.config.presets import with_config
from pairing.config.secrets import TOKEN_VARIABLE
from pairing.coordinator.options import ServerOptions
from pairing.coordinator.resuming import job_to_run
from pairing.errors import UsageError
from pairing.fleet.local import run_locally
from pairing.protocol.wire import DEFAULT_ADDRESS
from pairing.store.events import RunKind, Started


def preflight(job: Job, command: tuple[str, ...], *, paired: bool, most_launches: int) -> None:
    terminal.configure_logs()
    check_options(job, paired=paired)
    if command:
        check_script_options(job, paired=paired)
        check_command(command)
        terminal.announce_launches(most_launches)
    else:
        check_job(job)


def run_here(job: Job, kind: RunKind, server: ServerOptions, output: Output, command: tuple[str, ...] = ()) -> int:
    job = job_to_run(job, server.resume)
    preflight(job, command, paired=kind is RunKind.PAIR, most_launches=2 * (1 + job.reruns))
    started = Started(job=job, kind=kind, command_line=tuple(sys.argv[1:]))
    journal = run_locally(started, server, output.out, terminal.progress, worker_arguments=("--", *command))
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

    return run_here(with_config(flags.given(), config, scripted=bool(command)), RunKind.PAIR, server, output, command)


def train(
    *,
    flags: JobFlags = JOB,
    config: ConfigFlag = None,
    server: ServerFlags = SERVER,
    output: OutputFlags = OUTPUT,
) -> int:
    """Run the same job unpaired: the baseline, with the same losses and final digest."""

    return run_here(with_config(flags.given(), config), RunKind.TRAIN, server, output)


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

    Parameters
    ----------
    listen
        HOST:PORT for the workers to dial. Off loopback it needs a token.
    no_token
        Listen off loopback without a token. Whoever reaches the port can then read and overwrite weights.
    """
    from pairing.cli import terminal
    from pairing.coordinator.resuming import job_to_run
    from pairing.coordinator.server import Coordinator
    from pairing.store.events import Started

    terminal.configure_logs()
    job = job_to_run(with_config(flags.given(), config), server.resume)
    check_without_files(job)
    address, token = Address.parse(listen, "--listen"), security.token()
    if not (token or no_token or address.is_loopback):
        raise UsageError(
            f"--listen {address} lets other hosts overwrite a node's weights; "
            f"set {TOKEN_VARIABLE} or --token-file, or accept that with --no-token"
        )
    started = Started(job=job, command_line=tuple(sys.argv[1:]))
    journal = Coordinator(started, server, address, token, output.out, security).run(terminal.progress)
    return terminal.conclude(journal, output)
