"""`pairing launch slurm` and `pairing selftest`"""

import json
import shutil
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from pairing.cli.flags import OUTPUT, RUN, OutputFlags, RunFlags, UserCommand
from pairing.config.comparison import updated
from pairing.config.job import Job
from pairing.config.network import parse_nodes
from pairing.config.options import as_flags
from pairing.errors import USAGE_EXIT_CODE, UsageError
from pairing.hardware.inventory import capacity
from pairing.probe.keys import Role
from pairing.store.kinds import RunKind


def slurm(
    *,
    suspect: str | None = None,
    reference: str | None = None,
    nodes: str | None = None,
    save_trace: Path | None = None,
    sbatch: Annotated[tuple[str, ...], Parameter(allow_leading_hyphen=True)] = (),
    port: int = 7411,
    dry_run: bool = False,
    flags: RunFlags = RUN,
    command: UserCommand = (),
) -> int:
    """Submit a pair or a sweep to Slurm, follow it, and exit with its verdict. The default is `--preset soak`.

    Args:
        suspect: The flagged node.
        reference: A healthy node of the same kind. It also runs the coordinator.
        nodes: In place of those two, the nodes to sweep, such as 'node-[01-64]'. The first also runs the coordinator.
        save_trace: In a sweep, keep the majority's digests in this new file.
        sbatch: An option for sbatch, as in --sbatch=--partition=gpu. Repeatable.
        port: The coordinator's port.
        dry_run: Print the sbatch command and its script, and submit nothing.
    """
    from pairing.builtin.job_workload import BuiltIn
    from pairing.cli import terminal
    from pairing.compare.trace import check_writable
    from pairing.fleet.slurm import NodeUnavailable, SlurmJob, expand_host_list, follow
    from pairing.pair.coordinator.resuming import job_to_run
    from pairing.report.status import read_run
    from pairing.script.script_workload import Script
    from pairing.store.folder import RunFolder, check_unused, fresh_path
    from pairing.sweep.jobs import check_sweep
    from pairing.verdict.judgement import EXIT_CODES, Verdict

    terminal.configure_logs()
    server, output, is_sweep = flags.server, flags.output, nodes is not None
    if is_sweep == bool(suspect or reference) or bool(suspect) != bool(reference) or (save_trace and not is_sweep):
        raise UsageError(
            "give --suspect and --reference for a pair, or else --nodes for a sweep, which may --save-trace"
        )
    if suspect and suspect == reference:
        raise UsageError("--suspect and --reference must be different nodes")
    preset = None if server.resume or (is_sweep and server.trace) else "soak"
    job, server_flags = flags.asked(preset, is_sweep), as_flags(server)
    roles: dict[str, Role | None] = {reference or "": Role.REFERENCE, suspect or "": Role.SUSPECT}
    if nodes is not None:
        check_sweep(job, server, saves_trace=bool(save_trace), has_command=bool(command))
        roles = dict.fromkeys(parse_nodes(",".join(expand_host_list(nodes)) + ",", fewest=1 if server.trace else 2))
    kind = RunKind.SWEEP if is_sweep else RunKind.PAIR
    job = (Script if command else BuiltIn).accept(job_to_run(job, server.resume), kind)
    if is_sweep and isinstance(job, Job):
        # A sweep takes these differently when they are given, even at their usual values.
        given = job.model_fields_set - job.model_dump(exclude_defaults=True).keys()
        server_flags += [f"--{name}={getattr(job, name)}" for name in ("dp", "model") if name in given]
        if job.preset == "soak":  # The preset's type is not one that was asked for.
            job = job.model_copy(update={"dtype": Job().dtype})
    if save_trace:
        check_writable(save_trace, "--save-trace")
        server_flags.append(f"--save-trace={save_trace.resolve()}")
    check_unused(output.out)
    out = server.resume or output.out or fresh_path()
    batch = SlurmJob(roles, job, out.resolve(), command, server_flags, sbatch, port)
    try:
        if dry_run and not shutil.which("scontrol"):
            terminal.log.warning("Slurm is not installed here, so this script lacks the request for the nodes' GPUs")
            address = batch.first_node
        else:
            batch, address = batch.on_these_nodes(is_resumed=bool(server.resume))
        if dry_run:
            print(batch.as_shell_command(address))
            return 0
        job_id = batch.submit(address)
    except NodeUnavailable as advice:
        print(f"pairing: {advice}", file=sys.stderr)
        return USAGE_EXIT_CODE

    terminal.log.info("submitted; it goes on if you leave", job=job_id, out=str(out), log=str(batch.log_file))
    follow(job_id, lambda state: terminal.log.info("slurm", job=job_id, state=state))
    if not RunFolder(out).events_file.exists():
        why = f"job {job_id} ended before the run began; read {batch.log_file}"
        print(f"INCONCLUSIVE {suspect or nodes}: {why}", file=sys.stderr)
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
        cases = [Case(each.name, "system-out" if each.passed else "failure", each.found) for each in trials]
        write_junit(output.junit, cases)
    if output.as_json:
        print(json.dumps({"passed": passed, "injected": True, "trials": [asdict(each) for each in trials]}, indent=2))
    else:
        print("\nPairing works on this machine." if passed else "\nDo not trust Pairing's verdicts on this machine.")
        print("These faults were injected, and say nothing about its hardware.")
    return 0 if passed else 1
