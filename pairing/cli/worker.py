"""`pairing worker`"""

from pathlib import Path
from typing import Annotated

from cyclopts import Group, Parameter, validators

from pairing.cli.flags import GROUPS, SECURITY, SecurityFlags, UserCommand
from pairing.config.network import DEFAULT_ADDRESS, Address, Rendezvous
from pairing.config.options import parse_duration
from pairing.errors import USAGE_EXIT_CODE, UsageError
from pairing.hardware.inventory import name_this_host
from pairing.probe.keys import Role
from pairing.text import printable

_ONE_HOST = Rendezvous()


def worker(
    *,
    role: Role | None = None,
    coordinator: str | None = None,
    wait: str = "10m",
    model: str | None = None,
    data: Path | None = None,
    eval_data: Path | None = None,
    threads: Annotated[int | None, Parameter(validator=validators.Number(gte=1))] = None,
    host: str | None = None,
    rendezvous: Annotated[
        Rendezvous, Parameter(name="*", group=Group("A side of several hosts", sort_key=len(GROUPS)))
    ] = _ONE_HOST,
    security: SecurityFlags = SECURITY,
    record: Annotated[Path | None, Parameter(show=False)] = None,
    part: Annotated[str, Parameter(show=False)] = "",
    command: UserCommand = (),
) -> int:
    """Run one node of a pair or a sweep. It takes the job from the coordinator, and exits with the verdict's code.

    With `-- COMMAND` it runs that training script in place of the built-in job.

    Args:
        role: reference on the healthy node, suspect on the flagged one. In a sweep, leave it out.
        coordinator: The coordinator's HOST:PORT. With --role, by default 127.0.0.1:7411.
        wait: How long to keep connecting to a coordinator that is not up yet.
        model: Where this node keeps the job's model, if elsewhere.
        data: Where this node keeps the job's data, if elsewhere.
        eval_data: Where this node keeps the job's test questions, if elsewhere.
        threads: CPU threads for each of this node's ranks, if not the job's.
        host: The name to report this node by, such as the scheduler's. By default its host name.
    """
    from pairing.cli.terminal import configure_logs
    from pairing.pair.worker.link import Endpoint
    from pairing.pair.worker.node import Worker, WorkerOptions, run_worker
    from pairing.script.launch.runner import check_command
    from pairing.sweep.round_worker import SweepWorker

    configure_logs()
    if not (role or coordinator):
        raise UsageError("give --role for a pair, or --coordinator alone to join a sweep")
    local = {"model": model, "data": data, "eval_data": eval_data, "threads": threads}
    overrides: dict[str, object] = {name: value for name, value in local.items() if value is not None}
    endpoint = Endpoint(str(Address.parse(coordinator or DEFAULT_ADDRESS, "--coordinator")), security)
    # Any error in these should come now, not from the link's thread.
    security.token()
    security.pem_files()
    name_this_host(host)
    if not role and rendezvous.nnodes > 1:
        raise UsageError("--nnodes is for a side of a pair, and needs --role; in a sweep each host is a node")
    if command:
        check_command(command)
    else:
        rendezvous.endpoint()
    options = WorkerOptions(role, endpoint, parse_duration(wait), overrides, command, record, rendezvous, part)
    end = run_worker(options, Worker if role else SweepWorker)
    if end.exit_code == USAGE_EXIT_CODE:
        raise UsageError(end.headline)
    print(*map(printable, end.headline.split("\n")), sep="\n")
    return end.exit_code
