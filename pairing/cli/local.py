"""What the commands that run a job on this machine have in common."""

import sys

from pairing.cli import terminal
from pairing.cli.flags import Output
from pairing.coordinator.options import Hosting
from pairing.coordinator.resuming import job_to_run
from pairing.job.keys import Role
from pairing.job.options import Job
from pairing.job.preflight import check_job, check_options, check_script_options
from pairing.results.events import Started
from pairing.studies.local import run_locally
from pairing.worker.command import check_command


def preflight(job: Job, command: tuple[str, ...], *, paired: bool, most_launches: int) -> None:
    terminal.configure_logs()
    check_options(job, paired=paired)
    if command:
        check_script_options(job, paired=paired)
        check_command(command)
        terminal.announce_launches(most_launches)
    else:
        check_job(job)


def run_here(job: Job, roles: tuple[Role, ...], hosting: Hosting, output: Output, command: tuple[str, ...] = ()) -> int:
    job = job_to_run(job, hosting.resume)
    preflight(job, command, paired=len(roles) == 2, most_launches=len(roles) * (1 + job.reruns))
    started = Started(job=job, roles=roles, command_line=tuple(sys.argv[1:]))
    journal = run_locally(started, hosting, output.out, terminal.progress, worker_arguments=("--", *command))
    return terminal.conclude(journal, output)
