"""`pairing record`"""

import sys
from pathlib import Path

from pairing.cli.flags import JOB, OUTPUT, ConfigFlag, JobFlags, OutputFlags, UserCommand
from pairing.job.config import for_trace, with_config


def record(
    *,
    trace: Path,
    deterministic: bool = False,
    job: JobFlags = JOB,
    config: ConfigFlag = None,
    output: OutputFlags = OUTPUT,
    command: UserCommand = (),
) -> int:
    """Store one run's digests, of the built-in job or of `-- COMMAND`, to verify against later.

    Parameters
    ----------
    trace
        The new file to write.
    deterministic
        Turn on torch's deterministic algorithms in the command, now and at each verify.
    """
    from pairing.cli import terminal
    from pairing.cli.local import preflight
    from pairing.results.trace import Manifest, check_traceable, check_writable
    from pairing.studies import traces

    job = for_trace(with_config(job, config, scripted=bool(command)))
    check_traceable(job)
    preflight(job, command, paired=False, most_launches=1)
    check_writable(trace)
    if deterministic and not command:
        terminal.log.warning("--deterministic has no effect without a command: the built-in job is deterministic")
    manifest = Manifest(job=job, command=command, deterministic=deterministic)
    journal = traces.record(trace, manifest, output.out, tuple(sys.argv[1:]), terminal.progress)
    if trace.exists():
        terminal.log.info("trace written", trace=str(trace), bytes=trace.stat().st_size)
    return terminal.conclude(journal, output)
