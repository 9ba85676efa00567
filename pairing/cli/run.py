"""`pairing run`"""

from pairing.cli.flags import HOSTING, JOB, OUTPUT, ConfigFlag, HostingFlags, JobFlags, OutputFlags, UserCommand
from pairing.job.config import with_config
from pairing.job.keys import Role


def run(
    *,
    job: JobFlags = JOB,
    config: ConfigFlag = None,
    hosting: HostingFlags = HOSTING,
    output: OutputFlags = OUTPUT,
    command: UserCommand = (),
) -> int:
    """Run a coordinator and both workers on this machine. With `-- COMMAND`, pair that training script."""
    from pairing.cli.local import run_here

    return run_here(with_config(job, config, scripted=bool(command)), tuple(Role), hosting, output, command)
