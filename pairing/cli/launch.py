"""`pairing launch slurm`"""

import shlex
import shutil
import sys
from typing import Annotated

from cyclopts import Parameter

from pairing.cli.flags import HOSTING, JOB, OUTPUT, ConfigFlag, HostingFlags, JobFlags, OutputFlags, UserCommand
from pairing.job.config import with_config
from pairing.job.errors import USAGE_EXIT_CODE
from pairing.job.keys import Role
from pairing.job.options import as_flags
from pairing.job.preflight import check_without_files


def slurm(
    *,
    suspect: str,
    reference: str,
    sbatch: Annotated[tuple[str, ...], Parameter(allow_leading_hyphen=True)] = (),
    port: int = 7411,
    dry_run: bool = False,
    job: JobFlags = JOB,
    config: ConfigFlag = None,
    hosting: HostingFlags = HOSTING,
    output: OutputFlags = OUTPUT,
    command: UserCommand = (),
) -> int:
    """Submit a pair to Slurm, follow it, and exit with its verdict. The default is `--preset soak`.

    Parameters
    ----------
    suspect
        The flagged node.
    reference
        A healthy node of the same kind. It also runs the coordinator.
    sbatch
        An option for sbatch, as in --sbatch=--partition=gpu. Repeatable.
    port
        The coordinator's port on the reference.
    dry_run
        Print the sbatch command and its script, and submit nothing.
    """
    from pairing.cli import terminal
    from pairing.coordinator.resuming import job_to_run
    from pairing.results.state import RunState
    from pairing.results.store import RunFolder, check_unused, fresh_path
    from pairing.results.verdict import EXIT_CODES, Verdict
    from pairing.studies.slurm import NodeUnavailable, SlurmPair, follow

    terminal.configure_logs()
    job = with_config(job, config, default_preset=None if hosting.resume else "soak", scripted=bool(command))
    job = job_to_run(job, hosting.resume)
    check_without_files(job, scripted=bool(command))
    check_unused(output.out)
    out = hosting.resume or output.out or fresh_path()
    nodes = {Role.REFERENCE: reference, Role.SUSPECT: suspect}
    pair = SlurmPair(nodes, job, out.resolve(), command, as_flags(hosting), sbatch, port)
    try:
        if dry_run and not shutil.which("scontrol"):
            terminal.log.warning("Slurm is not installed here, so this script lacks the request for the nodes' GPUs")
            address = reference
        else:
            pair, address = pair.on_these_nodes(is_resumed=bool(hosting.resume))
        if dry_run:
            print(f"{shlex.join(pair.sbatch_line())} <<'SCRIPT'\n{pair.script(address)}SCRIPT")
            return 0
        job_id = pair.submit(address)
    except NodeUnavailable as advice:
        print(f"pairing: {advice}", file=sys.stderr)
        return USAGE_EXIT_CODE

    terminal.log.info("submitted; it goes on if you leave", job=job_id, out=str(out), log=str(pair.log_file))
    follow(job_id, lambda state: terminal.log.info("slurm", job=job_id, state=state))
    folder = RunFolder(out)
    if not folder.events_file.exists():
        print(f"INCONCLUSIVE {suspect}: job {job_id} ended before the run began; read {pair.log_file}", file=sys.stderr)
        return EXIT_CODES[Verdict.INCONCLUSIVE]
    return terminal.conclude_stored(RunState.of(folder.events()), out, output)
