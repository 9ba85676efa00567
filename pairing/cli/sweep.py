"""`pairing sweep`"""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

from pairing.cli.flags import RUN, SECURITY, RunFlags, SecurityFlags, UserCommand
from pairing.config.network import DEFAULT_ADDRESS, Security, listening_address, parse_nodes
from pairing.errors import UsageError
from pairing.hardware.inventory import capacity
from pairing.probe.keys import WorkloadKind
from pairing.store.events import Started
from pairing.store.kinds import RunKind


def sweep(
    *,
    nodes: str | None = None,
    listen: str | None = None,
    save_trace: Path | None = None,
    no_token: bool = False,
    flags: RunFlags = RUN,
    security: SecurityFlags = SECURITY,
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
    from pairing.builtin.job_workload import BuiltIn
    from pairing.builtin.preflight import check_job
    from pairing.cli import terminal
    from pairing.compare.trace import check_writable, open_trace
    from pairing.pair.coordinator.server import Coordinator, RunContext
    from pairing.pair.local import local_coordinator, running_workers
    from pairing.script.launch.runner import check_command
    from pairing.sweep.jobs import JobRounds, check_sweep, misaimed_fault
    from pairing.sweep.sweep_run import SweepRun
    from pairing.sweep.sweep_traces import job_against, ranks_in
    from pairing.sweep.this_host import local_nodes

    terminal.configure_logs()
    server, output = flags.server, flags.output
    names = parse_nodes(nodes, fewest=1 if server.trace else 2) if nodes is not None else ()
    job = flags.asked(is_sweep=True)
    check_sweep(job, server, saves_trace=bool(save_trace), has_command=bool(command))
    if trace := open_trace(server.trace, of_a_sweep=True) if server.trace else None:
        job = job_against(trace, job, has_command=bool(command))
    if save_trace:
        check_writable(save_trace, "--save-trace")
    if not names:
        if listen or security != Security():
            raise UsageError(
                "--listen, --token-file and the TLS options are for other hosts' workers; give --nodes too"
            )
        if command:
            check_command(command)
        elif trace and ranks_in(trace)[0].workload is WorkloadKind.SCRIPT:
            raise UsageError("that trace is of a command, which is never run from a file; give it after --")
        else:
            accepted = BuiltIn.accept(job, RunKind.SWEEP)
            job = accepted.model_copy(update={"dp": accepted.dp or 1})
            check_job(JobRounds.job_for(job, capacity()))
    workers = [] if names else local_nodes(job, command, has_trace=bool(trace))
    names = names or tuple(worker.name for worker in workers)
    # A count of nodes gives no names, so that is checked once they have joined.
    if all(names) and (problem := misaimed_fault(job, names)):
        raise UsageError(problem)

    started = Started(job=job, kind=RunKind.SWEEP, nodes=names, command_line=tuple(sys.argv[1:]))
    contexts: list[RunContext] = [terminal.progress]
    if workers:
        coordinator = local_coordinator(started, server, output.out)
        contexts.insert(0, partial(running_workers, coordinator.token, workers))
    else:
        address, token = listening_address(listen or DEFAULT_ADDRESS, security, no_token)
        coordinator = Coordinator(started, server, address, token, output.out, security)
    workload = WorkloadKind.SCRIPT if command else None
    begin = partial(SweepRun, options=server, workload=workload, trace=trace, save_to=save_trace)
    journal = replace(coordinator, begin=begin).run(*contexts)
    if save_trace and save_trace.exists():
        terminal.log.info("trace written", trace=str(save_trace))
    elif save_trace:
        terminal.log.warning("no trace was written: no node matched, with every round confirmed by another")
    return terminal.conclude(journal, output)
