"""`pairing coordinator`"""

import os
import sys

from pairing.cli.flags import HOSTING, JOB, OUTPUT, ConfigFlag, HostingFlags, JobFlags, OutputFlags
from pairing.job.architecture import PRESETS
from pairing.job.errors import UsageError
from pairing.job.options import with_config
from pairing.job.preflight import check_model, check_options
from pairing.protocol.wire import DEFAULT_ADDRESS, TOKEN_VARIABLE, Address


def coordinator(
    *,
    listen: str = DEFAULT_ADDRESS,
    job: JobFlags = JOB,
    config: ConfigFlag = None,
    hosting: HostingFlags = HOSTING,
    output: OutputFlags = OUTPUT,
) -> int:
    """Run the coordinator alone. It hands the job to two workers, which may start before or after it.

    Parameters
    ----------
    listen
        HOST:PORT for the workers to dial. Off loopback it needs PAIRING_TOKEN.
    """
    from pairing.cli import terminal
    from pairing.coordinator.server import Coordinator
    from pairing.results.events import Started

    terminal.configure_logs()
    job = with_config(job, config)
    check_options(job, paired=True)
    if job.model in PRESETS:  # Files are the workers' to check: they need not exist on this host.
        check_model(job, PRESETS[job.model])
    address, token = Address.parse(listen, "--listen"), os.environ.get(TOKEN_VARIABLE, "").strip()
    if not token and not address.is_loopback:
        raise UsageError(f"--listen {address} lets other hosts overwrite a node's weights; set {TOKEN_VARIABLE}")
    started = Started(job=job, command_line=tuple(sys.argv[1:]))
    return terminal.conclude(Coordinator(started, hosting, address, token, output.out).run(terminal.progress), output)
