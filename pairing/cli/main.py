"""The entry point: the commands, and how their errors reach the user. Slow imports wait until Ctrl-C is caught."""

import gc
import io
import os
import signal
import sys
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TextIO

import pairing
from pairing.errors import USAGE_EXIT_CODE, UsageError
from pairing.text import printable

if TYPE_CHECKING:
    from cyclopts import App

_INTERRUPTED_EXIT_CODE = 13


def build_app() -> "App":
    from cyclopts import App, Group, Parameter

    from pairing.cli import campaign, determinism, diff, flags, fleet, results, run, sweep, watch, worker

    app = App(
        name="pairing",
        help="Settles whether a node computes correctly, by running one job on it and on a healthy node.",
        version=pairing.__version__,
        default_parameter=Parameter(negative=()),
        group_parameters=flags.GROUPS["Parameters"],
        result_action="return_value",
    )
    launch = App(name="launch", help="Submit a pair or a sweep to a cluster.")
    launch.command(fleet.slurm)
    subjects: dict[str, list[Any]] = {
        "Test a node": [run.run, sweep.sweep, launch, run.coordinator, worker.worker, fleet.selftest],
        "Protect a real job": [watch.watch],
        "Test a script": [determinism.check, determinism.record, determinism.verify, diff.diff],
        "Read a result": [results.status, results.serve, results.report, results.history],
        "Train without a partner": [run.train, campaign.campaign],
    }
    for order, (title, commands) in enumerate(subjects.items()):
        group = Group(title, sort_key=order)
        for place, command in enumerate(commands):
            if isinstance(command, App):
                command.group, command.sort_key = (group,), place
                app.command(command)
            else:
                app.command(command, group=group, sort_key=place)
    return app


def dispatch(arguments: Sequence[str]) -> int:
    """What follows `--` is the user's own command, and is never parsed."""
    from cyclopts import CycloptsError
    from pydantic import ValidationError

    from pairing.config.options import explain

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


class _Interruptions:
    """Turns SIGTERM too into KeyboardInterrupt, so that children are ended on the way out."""

    class Interrupt(KeyboardInterrupt):
        """Once the plain class has left an `exec`, as in dataclasses, Python exits by SIGINT whoever catches it."""

    def __init__(self) -> None:
        self.has_occurred = False
        self._handle(self._interrupt)
        sys.unraisablehook = self._try_again

    def ignore(self) -> None:
        self._handle(signal.SIG_IGN)

    def _handle(self, handler: Any) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, handler)

    def _interrupt(self, _number: int, _frame: object) -> None:
        self.has_occurred = True
        raise self.Interrupt

    def _try_again(self, lost: "sys.UnraisableHookArgs") -> None:
        """No exception leaves a finalizer, and imports run many."""
        if lost.exc_type is self.Interrupt:
            threading.Timer(0.01, os.kill, (os.getpid(), signal.SIGINT)).start()
        else:
            sys.__unraisablehook__(lost)


class _Output(io.FileIO):
    """A reader that has had enough, as `head` has, changes neither the run nor its exit code."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)


def _outlast_the_reader(stream: TextIO) -> TextIO:
    """It also gets a verdict to a terminal that lacks its arrows."""
    if not isinstance(stream, io.TextIOWrapper):
        return stream
    raw = io.BufferedWriter(_Output(stream.fileno(), "w", closefd=False))
    return io.TextIOWrapper(raw, stream.encoding, "backslashreplace", line_buffering=True)


def main() -> NoReturn:
    gc.set_threshold(20_000)  # By default, collecting garbage takes a fifth of the time of start-up.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    sys.stdout, sys.stderr = _outlast_the_reader(sys.stdout), _outlast_the_reader(sys.stderr)
    interruptions = _Interruptions()
    try:
        code = dispatch(sys.argv[1:])
        interruptions.ignore()  # The outcome stands, however long Python takes to exit.
    except BaseException as error:
        interruptions.ignore()
        if interruptions.has_occurred or isinstance(error, KeyboardInterrupt):  # An import may turn it into any error.
            print("INCONCLUSIVE: interrupted", file=sys.stderr)
            code = _INTERRUPTED_EXIT_CODE
        elif isinstance(error, UsageError):
            print("pairing:", printable(" ".join(str(error).split())), file=sys.stderr)
            code = USAGE_EXIT_CODE
        else:
            raise
    sys.exit(code)
