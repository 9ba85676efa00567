"""What the commands that run the built-in job on this machine have in common."""

import sys

from pairing.cli import terminal
from pairing.cli.flags import Output
from pairing.coordinator.options import Hosting
from pairing.job.keys import Role
from pairing.job.options import Job
from pairing.job.preflight import check_job, check_options
from pairing.results.events import Started
from pairing.studies.local import run_locally


def run_here(job: Job, roles: tuple[Role, ...], hosting: Hosting, output: Output) -> int:
    terminal.configure_logs()
    check_options(job, paired=len(roles) == 2)
    check_job(job)
    started = Started(job=job, roles=roles, command_line=tuple(sys.argv[1:]))
    return terminal.conclude(run_locally(started, hosting, output.out, terminal.progress), output)
