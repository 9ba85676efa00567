"""`pairing verify`"""

import shlex
import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from pairing.cli.flags import JOB, OUTPUT, JobFlags, OutputFlags, UserCommand
from pairing.job.errors import UsageError
from pairing.job.options import updated


def verify(
    *,
    trace: Path,
    step_offset: Annotated[int, Parameter(validator=validators.Number(gte=0))] = 0,
    vary: tuple[str, ...] = (),
    job: JobFlags = JOB,
    output: OutputFlags = OUTPUT,
    command: UserCommand = (),
) -> int:
    """Run again, here and now, against a stored trace. The built-in job's options come from the trace.

    Parameters
    ----------
    trace
        A file from `pairing record`.
    step_offset
        The command resumes from the recorded run's state after this step.
    vary
        A difference in environment that must not matter, such as OMP_NUM_THREADS or torch. Repeatable.
    """
    from pairing.cli import terminal
    from pairing.cli.local import preflight
    from pairing.results.events import Started
    from pairing.results.trace import check_traceable, open_trace
    from pairing.studies.traces import verify_command, verify_job

    stored = open_trace(trace)
    recorded = stored.manifest
    if recorded.command and not command:
        raise UsageError(
            f"{trace} is of a command, which is never run from a file; add: -- {shlex.join(recorded.command)}"
        )
    if not recorded.command and (command or step_offset):
        raise UsageError(f"{trace} is of the built-in job, so it takes no command and no --step-offset")
    preset = job.preset
    if not command:
        not_repeated = {"inject": (), "save_models": None, "checkpoint_every": None, "checkpoint_dir": None}
        job = updated(recorded.job, **not_repeated | job.model_dump(exclude_unset=True))
    check_traceable(job)
    preflight(job, command, paired=False, most_launches=2)
    if preset:
        terminal.log.warning("--preset has no effect on verify: the trace decides the job and its length")
    names = tuple(item.partition("=")[0] for item in vary)
    started = Started(
        kind="verify", job=job, vary=names, command_line=tuple(sys.argv[1:]), trace_injected=recorded.job.inject
    )
    if command:
        again = recorded.model_copy(update={"job": job, "command": command})
        return terminal.conclude(verify_command(stored, started, output.out, again, step_offset), output)
    return terminal.conclude(verify_job(stored, started, output.out, terminal.progress), output)
