"""A whole check, from its first launch to its result."""

import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

from pairing.check.agreement import cache_read_by, files_that_differ, reads_of_an_earlier_run, shared_flaws
from pairing.check.alone.device_tests import DeviceTests
from pairing.check.check_options import CheckOptions, parse_vary
from pairing.check.diagnosis import diagnose, first_guess
from pairing.check.reruns import Reruns
from pairing.check.subjects import Runs, Subject, run_until_different
from pairing.config.comparison import Comparison
from pairing.config.options import parse_duration
from pairing.record import Event
from pairing.report.outputs import write_outputs
from pairing.script.launch.flaws import lack_of_training, unequal_parameters
from pairing.script.launch.instruments import Faults, LaunchOptions, Limit, Pin, Pins, Probing, Saving
from pairing.script.launch.runner import Outcome
from pairing.script.script_workload import Script
from pairing.store.events import Ended, Started
from pairing.store.folder import Journal, RunFolder
from pairing.store.kinds import RunKind

INTERRUPTED = "it was interrupted"


@contextmanager
def study(started: Started, out: Path | None) -> Iterator[tuple[Journal, Path]]:
    """A run folder and a scratch folder. An interrupted study still ends with a result."""
    journal = Journal(RunFolder.create(out), started, write_outputs)
    with tempfile.TemporaryDirectory(prefix="pairing-") as scratch:
        try:
            yield journal, Path(scratch)
        except KeyboardInterrupt:
            journal.record(Ended(cut_short=INTERRUPTED))
    journal.record(Ended())


def end_study(journal: Journal, outcome: Outcome, found: Iterable[Event], cut_short: str | None) -> None:
    """Records what that one launch shows by itself, then each finding as it is made, and then the end."""
    for event in chain(
        outcome.strikes(journal.state.job), lack_of_training(outcome), unequal_parameters(outcome), found
    ):
        journal.record(event)
    journal.record(Ended(cut_short=cut_short))


def checked_launch(job: Comparison, steps: int | None, compare: Iterable[str], *, deterministic: bool) -> LaunchOptions:
    """For a run under test, which is never pinned."""
    return LaunchOptions(
        limit=Limit(steps, steps),
        probing=Probing(reuses_digests=True),
        saving=Saving(list(compare), saves="files-differ" not in job.allow),
        pins=Pins(deterministic=deterministic),
        faults=Faults(list(job.inject), job.seed),
    )


def check_determinism(
    make_subject: Callable[[Path, Path], Subject],
    options: CheckOptions,
    out: Path | None,
    command_line: tuple[str, ...] = (),
    tell: Callable[[str], object] = lambda _: None,
) -> Journal:
    """`make_subject` takes a scratch folder and a folder for logs."""
    varied = parse_vary(options.vary)
    asked = Comparison(steps=options.steps, max_steps=options.max_steps, allow=options.allow)
    job = Script.accept(asked, RunKind.CHECK)
    started = Started(kind=RunKind.CHECK, job=job, vary=tuple(varied), strict=options.strict, command_line=command_line)
    with study(started, out) as (journal, scratch):
        subject = make_subject(scratch, journal.folder.logs)
        attach = checked_launch(job, job.step_limit, options.compare, deterministic=options.deterministic)
        runs, unsettled = run_until_different(subject, options.num_runs, attach), None
        if "reads-earlier-run" not in job.allow:
            runs, attach, unsettled = _without_its_cache(subject, runs, attach, tell)
        for event in runs.events():
            journal.record(event)
        found: Iterable[Event] = ()
        if runs.other and (divergences := runs.pair().first_divergence()):
            found = [first_guess(divergences[0], runs)]
            if not options.no_diagnose:
                tell(f"run {runs.number} differs from run 1; rerunning to find out why")
                deadline = time.monotonic() + parse_duration(options.diagnose_budget)
                found = diagnose(
                    runs, attach, Reruns(subject, runs.number, deadline, tell), DeviceTests(journal, deadline, tell)
                )
        elif runs.other and not runs.has_failed:
            found = chain(
                reads_of_an_earlier_run(runs.other),
                files_that_differ(runs.pair(), runs.first.file_digests, runs.other),
                shared_flaws(runs.first, partial(subject.run, 1)),
            )
        end_study(journal, runs.first, found, unsettled)
    return journal


def _without_its_cache(
    subject: Subject, runs: Runs, attach: LaunchOptions, tell: Callable[[str], object]
) -> tuple[Runs, LaunchOptions, str | None]:
    """The runs to judge, the options for their reruns, and why nothing is settled if that is so."""
    if not ((later := runs.other) and (cache := cache_read_by(later)) and runs.agree):  # The last reads both streams.
        return runs, attach, None
    tell(f"run {runs.number} read {cache}, which an earlier run wrote; running it again with that hidden")
    hidden = attach.with_pins(names=[Pin.LEFTOVER])
    if not (afresh := subject.run(runs.number, hidden)).failure:
        return replace(runs, other=afresh), hidden, None
    if not any(reads_of_an_earlier_run(later)):  # A library's own files may be no cache at all.
        return runs, attach, None
    unsettled = (
        f"the later run read {cache}, which an earlier run wrote, and with that hidden it {afresh.detail}. "
        "Give each run a fresh folder, such as {run_dir}, or pass --allow reads-earlier-run"
    )
    return runs, attach, unsettled
