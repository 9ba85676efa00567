"""What the user sees: logs and a progress bar on standard error, then the verdict on standard output."""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import structlog
from rich.console import Console, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from pairing.attribution.attributions import Attribution
from pairing.attribution.in_words import describe_progress
from pairing.builtin.job_workload import BuiltIn
from pairing.builtin.preflight import check_job
from pairing.cli.flags import OutputOptions
from pairing.compare.mismatch import Mismatch
from pairing.config.comparison import Comparison
from pairing.errors import UsageError
from pairing.record import Event
from pairing.report.ci import Case, report_to_github, write_junit
from pairing.report.result import result_json
from pairing.report.run_view import view_for
from pairing.report.summary import summary
from pairing.script.launch.runner import check_command, trackers_turned_off
from pairing.script.script_workload import Script
from pairing.store.folder import Journal
from pairing.store.kinds import RunKind
from pairing.store.state import RunState
from pairing.text import count
from pairing.verdict.rules import judge, rules_of

_MISMATCHES_LOGGED = 5
log = structlog.get_logger()


def configure_logs(*, quiet: bool = False) -> None:
    """Readable on a terminal, and JSON otherwise."""
    on_terminal = sys.stderr.isatty()
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="%H:%M:%S" if on_terminal else "iso", utc=not on_terminal),
            structlog.dev.ConsoleRenderer(pad_level=False) if on_terminal else structlog.processors.JSONRenderer(),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(logging.WARNING if quiet else logging.INFO),
        # Looked up for each line, since the progress bar redirects it.
        logger_factory=lambda *_: structlog.PrintLogger(sys.stderr),
    )


def announce_launches(command: tuple[str, ...], most: int) -> None:
    check_command(command)
    log.info(
        f"the command will be launched up to {count(most, 'time')}", trackers_turned_off=" ".join(trackers_turned_off())
    )


def spinner(doing: str) -> AbstractContextManager[object]:
    return Console(stderr=True).status(doing) if sys.stderr.isatty() else nullcontext()


class Bar(Progress):
    before_drawing: Callable[[], None] | None = None
    """For figures that cost too much to work out at every event."""

    def __init__(self) -> None:
        columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
        console = Console(stderr=True)
        super().__init__(
            *columns, console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal
        )

    def get_renderable(self) -> RenderableType:
        if self.before_drawing:
            self.before_drawing()
        return super().get_renderable()


@contextmanager
def progress(journal: Journal, _address: object = None) -> Iterator[None]:
    state, view, num_logged = journal.state, view_for(journal.state), 0
    stages_logged: set[tuple[int, str]] = set()

    def log_news(event: Event) -> None:
        nonlocal num_logged
        if isinstance(event, Mismatch) and (num_logged := num_logged + 1) <= _MISMATCHES_LOGGED:
            details = event.model_dump(mode="json", include={"step", "rank", "phase", "site"})
            log.warning("mismatch", **details, injected=bool(state.injected))
        elif isinstance(event, Attribution) and (event.number, event.stage) not in stages_logged:
            stages_logged.add((event.number, event.stage))
            doing = describe_progress(event) if event.is_under_way else "done"
            log.info("attribution", stage=event.stage.value, doing=doing)
        elif news := view.news_in(event):
            log.warning(news[0], **news[1], injected=bool(state.injected))

    def show_progress() -> None:
        done, planned, description = view.progress()
        shown.update(task, completed=done, total=planned, description=description)

    with Bar() as shown:
        task, shown.before_drawing = shown.add_task("starting", total=None), show_progress
        journal.watchers.append(log_news)
        yield


def conclude(journal: Journal, output: OutputOptions) -> int:
    return conclude_stored(journal.state, journal.folder.path, output)


def conclude_stored(state: RunState, folder: Path, output: OutputOptions, *, beside_a_job: bool = False) -> int:
    """Standard output is left to a job that runs beside Pairing, unless the result is asked for there."""
    words = sys.stderr if beside_a_job or output.as_json else sys.stdout
    if problem := rules_of(state).usage_problem:
        raise UsageError(problem)
    if output.as_json:
        print(result_json(state), end="")
    else:
        print(f"{summary(state)}\n\nRun folder: {folder}", file=words)
    if output.junit:
        write_junit(output.junit, [Case.of(state)])
    if os.environ.get("GITHUB_ACTIONS") == "true":
        report_to_github(state, words, os.environ.get("GITHUB_STEP_SUMMARY"))
    return judge(state).exit_code


def preflight(asked: Comparison, command: tuple[str, ...], kind: RunKind, most_launches: int) -> Comparison:
    """Resolves the workload, and refuses what can be known to be wrong before anything starts."""
    configure_logs()
    if not command:
        check_job(job := BuiltIn.accept(asked, kind))
        return job
    options = Script.accept(asked, kind)
    announce_launches(command, most_launches)
    return options
