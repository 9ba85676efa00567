"""`pairing launch slurm` and `pairing selftest`"""

import json
import shlex
import shutil
import sys
from dataclasses import asdict
from typing import Annotated, Literal

from cyclopts import Parameter

from pairing.cli.flags import JOB, OUTPUT, SERVER, ConfigFlag, JobFlags, OutputFlags, ServerFlags, UserCommand
from pairing.config.job import Job
from pairing.config.options import as_flags
from pairing.config.preflight import check_without_files
from pairing.config.presets import with_config
from pairing.errors import USAGE_EXIT_CODE
from pairing.hardware.inventory import capacity
from pairing.probe.keys import Role


def slurm(
    *,
    suspect: str,
    reference: str,
    sbatch: Annotated[tuple[str, ...], Parameter(allow_leading_hyphen=True)] = (),
    port: int = 7411,
    dry_run: bool = False,
    flags: JobFlags = JOB,
    config: ConfigFlag = None,
    server: ServerFlags = SERVER,
    output: OutputFlags = OUTPUT,
    command: UserCommand = (),
) -> int:
    """Submit a pair to Slurm, follow it, and exit with its verdict. The default is `--preset soak`.

    Args:
        suspect: The flagged node.
        reference: A healthy node of the same kind. It also runs the coordinator.
        sbatch: An option for sbatch, as in --sbatch=--partition=gpu. Repeatable.
        port: The coordinator's port on the reference.
        dry_run: Print the sbatch command and its script, and submit nothing.
    """
    from pairing.cli import terminal
    from pairing.coordinator.resuming import job_to_run
    from pairing.fleet.slurm import NodeUnavailable, SlurmPair, follow
    from pairing.report.status import read_run
    from pairing.store.folder import RunFolder, check_unused, fresh_path
    from pairing.verdict.rules import EXIT_CODES, Verdict

    terminal.configure_logs()
    job = with_config(flags.given(), config, default_preset=None if server.resume else "soak", scripted=bool(command))
    job = job_to_run(job, server.resume)
    check_without_files(job, scripted=bool(command))
    check_unused(output.out)
    out = server.resume or output.out or fresh_path()
    nodes = {Role.REFERENCE: reference, Role.SUSPECT: suspect}
    pair = SlurmPair(nodes, job, out.resolve(), command, as_flags(server), sbatch, port)
    try:
        if dry_run and not shutil.which("scontrol"):
            terminal.log.warning("Slurm is not installed here, so this script lacks the request for the nodes' GPUs")
            address = reference
        else:
            pair, address = pair.on_these_nodes(is_resumed=bool(server.resume))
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
    return terminal.conclude_stored(read_run(out)[0], out, output)


def selftest(
    *,
    device: Literal["auto", "cpu", "cuda", "xla"] = "auto",
    tp: int | None = None,
    dp: int = 1,
    output: OutputFlags = OUTPUT,
) -> int:
    """Plant faults on this machine, and show that each is found, placed and blamed correctly.

    Its runs are kept only with --out.

    Args:
        device: Where the ranks run.
        tp: Tensor-parallel ranks on each side. By default 2, or 1 on a host with one GPU.
        dp: Data-parallel ranks on each side.
    """
    from pairing.cli import terminal
    from pairing.config.job import updated
    from pairing.fleet.selftest import run_selftest
    from pairing.report.ci import Case, write_junit

    terminal.configure_logs(quiet=True)
    tp = (1 if device in ("auto", "cuda") and capacity().gpus == 1 else 2) if tp is None else tp
    trials = []
    for trial in run_selftest(updated(Job(), device=device, tp=tp, dp=dp), output.out):
        trials.append(trial)
        if not output.as_json:
            outcome = "ok" if trial.passed else f"FAILED, expected {trial.expected}"
            print(f"{trial.name}: {trial.found} ... {outcome}", flush=True)
    passed = all(trial.passed for trial in trials)
    if output.junit:
        write_junit(
            output.junit, [Case(each.name, "system-out" if each.passed else "failure", each.found) for each in trials]
        )
    if output.as_json:
        print(json.dumps({"passed": passed, "injected": True, "trials": [asdict(each) for each in trials]}, indent=2))
    else:
        print("\nPairing works on this machine." if passed else "\nDo not trust Pairing's verdicts on this machine.")
        print("These faults were injected, and say nothing about its hardware.")
    return 0 if passed else 1
