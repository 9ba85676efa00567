"""`pairing sweep`"""

import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from pairing.cli.flags import (
    JOB,
    OUTPUT,
    SECURITY,
    SERVER,
    ConfigFlag,
    JobFlags,
    OutputFlags,
    SecurityFlags,
    ServerFlags,
    UserCommand,
)
from pairing.config.job import Job
from pairing.config.network import DEFAULT_ADDRESS, Security, listening_address, parse_nodes
from pairing.config.preflight import check_job, check_sweep
from pairing.config.presets import with_config
from pairing.errors import UsageError
from pairing.hardware.inventory import capacity
from pairing.probe.keys import Workload


def sweep(
    *,
    nodes: str | None = None,
    listen: str | None = None,
    save_trace: Path | None = None,
    no_token: bool = False,
    flags: JobFlags = JOB,
    config: ConfigFlag = None,
    server: ServerFlags = SERVER,
    security: SecurityFlags = SECURITY,
    output: OutputFlags = OUTPUT,
    command: UserCommand = (),
) -> int:
    """Find the bad node among many: all run the same rounds and vote, and each outlier is then paired.

    With no --nodes, this host's own GPUs or cores vote. With `-- COMMAND`, each round is a launch of that script.

    Args:
        nodes: How many workers to wait for, or their hosts with commas between. Start each with no --role.
        listen: HOST:PORT for those workers to connect to. Off loopback it needs a token.
        save_trace: Keep the majority's digests in this new file, to test a lone node against with --trace.
        no_token: Listen off loopback without a token. Whoever reaches the port can then vote, and read weights.
    """
    from pairing.attach.launcher import check_command
    from pairing.cli import terminal
    from pairing.compare.trace import check_writable, open_trace
    from pairing.coordinator.server import Coordinator, RunContext
    from pairing.fleet.local import local_coordinator, running_workers
    from pairing.fleet.sweep.jobs import job_for
    from pairing.fleet.sweep.run import SweepRun
    from pairing.fleet.sweep.this_host import local_nodes
    from pairing.fleet.sweep.traces import job_against, ranks_in
    from pairing.store.events import RunKind, Started

    terminal.configure_logs()
    names = parse_nodes(nodes, fewest=1 if server.trace else 2) if nodes is not None else ()
    job = with_config(flags.given(), config, scripted=bool(command), is_sweep=True)
    check_sweep(job, server, saves_trace=bool(save_trace), scripted=bool(command))
    if trace := open_trace(server.trace, of_a_sweep=True) if server.trace else None:
        job = job_against(trace, job, has_command=bool(command))
    if save_trace:
        check_writable(save_trace, "--save-trace")
    contexts: list[RunContext] = [terminal.progress]
    if not names:
        _check_local(
            listen, security, command, is_script=bool(trace and ranks_in(trace)[0].workload is Workload.SCRIPT)
        )
        job = job.model_copy(update={"dp": job.dp or 1}) if not command else job
        if command:
            check_command(command)
        else:
            check_job(job_for(job, Workload.BUILT_IN, capacity()))
        workers = local_nodes(job, command, has_trace=bool(trace))
    _check_aims(job, names or [worker.name for worker in workers])

    started = Started(
        job=job, kind=RunKind.SWEEP, nodes=names or [each.name for each in workers], command_line=tuple(sys.argv[1:])
    )
    if names:
        address, token = listening_address(listen or DEFAULT_ADDRESS, security, no_token)
        coordinator = Coordinator(started, server, address, token, output.out, security)
    else:
        coordinator = local_coordinator(started, server, output.out)
        contexts.insert(0, partial(running_workers, coordinator.token, lambda _: workers))
    begin = partial(
        SweepRun, options=server, workload=Workload.SCRIPT if command else None, trace=trace, save_to=save_trace
    )
    journal = replace(coordinator, begin=begin).run(*contexts)
    if save_trace and save_trace.exists():
        terminal.log.info("trace written", trace=str(save_trace))
    elif save_trace:
        terminal.log.warning("no trace was written: no node matched, with every round confirmed by another")
    return terminal.conclude(journal, output)


def _check_local(listen: str | None, security: Security, command: Sequence[str], *, is_script: bool) -> None:
    if listen or security != Security():
        raise UsageError("--listen, --token-file and the TLS options are for other hosts' workers; give --nodes too")
    if is_script and not command:
        raise UsageError("that trace is of a command, which is never run from a file; give it after --")


def _check_aims(job: Job, names: Sequence[str]) -> None:
    """Where the nodes are named beforehand."""
    from pairing.fleet.sweep.jobs import is_aimed_at

    for spec in job.inject if all(names) else ():
        if not any(is_aimed_at(spec, name) for name in names):
            raise UsageError(f"--inject {spec}: no such node; the first is {names[0]}")
