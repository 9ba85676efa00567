"""`pairing watch`"""

import os
import re
import sys
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

from pairing.cli.flags import OUTPUT, PAGE, SECURITY, OutputFlags, OutputOptions, PageFlags, SecurityFlags, UserCommand
from pairing.config.network import listening_address
from pairing.errors import UsageError
from pairing.hardware.inventory import HOST_VARIABLE, name_this_host
from pairing.text import printable

if TYPE_CHECKING:
    from pairing.watch.node.node_watch import NodeEnd


def watch(
    *,
    budget: str = "1%",
    on_fault: Literal["stop", "continue", "correct"] = "stop",
    coordinator: str | None = None,
    host: str | None = None,
    no_token: bool = False,
    page: PageFlags = PAGE,
    security: SecurityFlags = SECURITY,
    output: OutputFlags = OUTPUT,
    as_coordinator: Annotated[bool, Parameter(show=False)] = False,
    command: UserCommand = (),
) -> int:
    """Check a real job's devices as it trains, with no second node: `pairing watch -- torchrun train.py`.

    It exits with 11 if it convicts a device, and otherwise with the job's own code.

    Args:
        budget: The share of the job's time that checks may take.
        on_fault: After a conviction: end the job, only report, or verify every call of that operator from then on.
        coordinator: HOST:PORT, the same on every node of a job. The node that has that address serves it.
        host: The name to report this node by. By default Slurm's name for it, or else its host name.
        no_token: Do without a token off loopback. Whoever reaches the port can then stop the job, and read tensors.
    """
    from pairing.cli import terminal
    from pairing.script.launch.runner import check_command
    from pairing.watch.node.job_process import end_as
    from pairing.watch.node.node_watch import NodeWatch
    from pairing.watch.serving import WatchPlan, serve

    terminal.configure_logs()
    if as_coordinator:
        serve()
        return 0
    share = parse_share(budget)
    check_command(command, "watch")
    address, token = (
        listening_address(coordinator, security, no_token, "--coordinator") if coordinator else (None, security.token())
    )
    if address and not address.port:
        raise UsageError(f"--coordinator {address}: the other nodes cannot find port 0; name one, such as 7411")
    security.pem_files()
    job_variables = dict(os.environ)
    name_this_host(host or os.environ.get(HOST_VARIABLE) or os.environ.get("SLURMD_NODENAME"))
    plan = WatchPlan(
        budget=share,
        on_fault=on_fault,
        address=address,
        security=security,
        page=page,
        out=output.out,
        command_line=tuple(sys.argv[1:]),
        token=token,
    )
    end = NodeWatch(plan).run(command, job_variables, quiet=output.as_json)
    try:
        _conclude(end, output)
    except (UsageError, OSError) as error:  # The job's exit code must still get through.
        print(f"pairing: {printable(str(error))}", file=sys.stderr)
    return end_as(end.exit_code)


def parse_share(text: str) -> float:
    found = re.fullmatch(r"(\d{0,3}[.,]?\d{1,9}) ?%", text.strip())
    if not (found and 0 < (percent := float(found[1].replace(",", "."))) <= 100):
        raise UsageError(
            f"--budget {text[:40]}: give a share above 0 and up to 100%, with its sign, such as 1% or 0.5%"
        )
    return percent / 100


def _conclude(end: "NodeEnd", output: OutputOptions) -> None:
    """The node that served the coordinator has the whole run. Any other has been told its outcome."""
    from pairing.cli import terminal
    from pairing.report.status import read_run
    from pairing.store.events import Ended

    if not end.folder:
        print(end.result if output.as_json else "", end="")
        lines = end.headline.split("\n") if end.headline else [f"UNWATCHED: no longer watched: {end.why_unwatched}"]
        print(*map(printable, lines), sep="\n", file=sys.stderr)
        return
    state, _ = read_run(end.folder)
    if not state.ended:
        state.apply(Ended(cut_short=end.why_unwatched or "its coordinator could not store the end of the run"))
    end.verdict_code = max(end.verdict_code, terminal.conclude_stored(state, end.folder, output, beside_a_job=True))
