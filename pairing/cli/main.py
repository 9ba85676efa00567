"""The entry point: the commands, and how their errors reach the user. Slow imports wait until Ctrl-C is caught."""

import io
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import pairing
from pairing.job.errors import USAGE_EXIT_CODE, UsageError

if TYPE_CHECKING:
    from cyclopts import App

_INTERRUPTED_EXIT_CODE = 13


def build_app() -> "App":
    from cyclopts import App, Parameter

    from pairing.cli import (
        campaign,
        check,
        coordinator,
        launch,
        record,
        report,
        run,
        selftest,
        status,
        train,
        verify,
        worker,
    )

    app = App(
        name="pairing",
        help="Settles whether a node computes correctly, by running one job on it and on a healthy node.",
        version=pairing.__version__,
        default_parameter=Parameter(negative=()),
        result_action="return_value",
    )
    commands: tuple[Callable[..., int], ...] = (
        run.run,
        coordinator.coordinator,
        worker.worker,
        train.train,
        check.check,
        record.record,
        verify.verify,
        status.status,
        report.report,
        selftest.selftest,
        campaign.campaign,
    )
    for order, command in enumerate(commands):
        app.command(command, sort_key=order)
    launchers = App(name="launch", help="Submit a pair to a cluster.", sort_key=len(commands))
    launchers.command(launch.slurm)
    app.command(launchers)
    return app


def dispatch(arguments: Sequence[str]) -> int:
    """What follows `--` is the user's own command, and is never parsed."""
    from cyclopts import CycloptsError
    from pydantic import ValidationError

    from pairing.job.options import explain

    arguments = list(arguments)
    cut = arguments.index("--") if "--" in arguments else len(arguments)
    user_command = tuple(arguments[cut + 1 :])
    try:
        command, bound, unparsed = build_app().parse_args(arguments[:cut], print_error=False, exit_on_error=False)
    except CycloptsError as error:
        cause = error.__cause__
        raise UsageError(explain(cause) if isinstance(cause, ValidationError) else str(error)) from error
    if "command" in unparsed:
        bound.arguments["command"] = user_command
    elif user_command:
        raise UsageError(f"pairing {' '.join(arguments[:1])} takes no command after --")
    return command(*bound.args, **bound.kwargs) or 0


def main() -> NoReturn:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    if isinstance(sys.stdout, io.TextIOWrapper):  # A verdict must reach a terminal that lacks its arrows too.
        sys.stdout.reconfigure(errors="backslashreplace")
    interrupted = False

    def interrupt(_number: int, _frame: object) -> None:
        nonlocal interrupted
        interrupted = True
        raise KeyboardInterrupt  # For SIGTERM too, so that children are ended on the way out.

    def handle_stop_signals(handler: Any) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, handler)

    handle_stop_signals(interrupt)
    try:
        try:
            code = dispatch(sys.argv[1:])
        finally:
            handle_stop_signals(signal.SIG_IGN)  # The outcome stands, however long the interpreter takes to exit.
    except BaseException as error:
        if interrupted or isinstance(error, KeyboardInterrupt):  # An import that is interrupted can raise anything.
            print("INCONCLUSIVE: interrupted", file=sys.stderr)
            code = _INTERRUPTED_EXIT_CODE
        elif isinstance(error, UsageError):
            print("pairing:", " ".join(str(error).split()), file=sys.stderr)
            code = USAGE_EXIT_CODE
        else:
            raise
    sys.exit(code)
