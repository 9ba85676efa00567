"""`pairing train`"""

from pairing.cli.flags import HOSTING, JOB, OUTPUT, ConfigFlag, HostingFlags, JobFlags, OutputFlags
from pairing.job.config import with_config
from pairing.job.keys import Role


def train(
    *,
    job: JobFlags = JOB,
    config: ConfigFlag = None,
    hosting: HostingFlags = HOSTING,
    output: OutputFlags = OUTPUT,
) -> int:
    """Run the same job unpaired: the baseline, with the same losses and final digest."""
    from pairing.cli.local import run_here

    return run_here(with_config(job, config), (Role.REFERENCE,), hosting, output)
