"""`pairing coordinator`"""

import sys

from pairing.cli.flags import (
    HOSTING,
    JOB,
    OUTPUT,
    SECURITY,
    ConfigFlag,
    HostingFlags,
    JobFlags,
    OutputFlags,
    SecurityFlags,
)
from pairing.job.config import with_config
from pairing.job.errors import UsageError
from pairing.job.preflight import check_without_files
from pairing.protocol.wire import DEFAULT_ADDRESS, TOKEN_VARIABLE, Address


def coordinator(
    *,
    listen: str = DEFAULT_ADDRESS,
    no_token: bool = False,
    job: JobFlags = JOB,
    config: ConfigFlag = None,
    hosting: HostingFlags = HOSTING,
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
    from pairing.results.events import Started

    terminal.configure_logs()
    job = job_to_run(with_config(job, config), hosting.resume)
    check_without_files(job)
    address, token = Address.parse(listen, "--listen"), security.token()
    if not (token or no_token or address.is_loopback):
        raise UsageError(
            f"--listen {address} lets other hosts overwrite a node's weights; "
            f"set {TOKEN_VARIABLE} or --token-file, or accept that with --no-token"
        )
    started = Started(job=job, command_line=tuple(sys.argv[1:]))
    journal = Coordinator(started, hosting, address, token, output.out, security).run(terminal.progress)
    return terminal.conclude(journal, output)
