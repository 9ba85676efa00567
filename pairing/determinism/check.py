"""A whole check, from its first launch to its result."""

import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

from pairing.attach.options import AttachOptions
from pairing.config.job import Job
from pairing.config.options import parse_duration
from pairing.determinism.diagnosis import diagnose, first_guess
from pairing.determinism.options import CheckOptions, parse_vary
from pairing.determinism.reruns import Reruns
from pairing.determinism.subjects import Subject, run_until_different
from pairing.determinism.warnings import files_that_differ, reads_of_an_earlier_run, unsorted_listings
from pairing.report.result import result_json
from pairing.store.events import Ended, Event, RunKind, Started
from pairing.store.folder import Journal, RunFolder


@contextmanager
def study(started: Started, out: Path | None) -> Iterator[tuple[Journal, Path]]:
    """A run folder and a scratch folder. An interrupted study still ends with a result."""
    journal = Journal(RunFolder.create(out), started, result_json)
    with tempfile.TemporaryDirectory(prefix="pairing-") as scratch:
        try:
            yield journal, Path(scratch)
        except KeyboardInterrupt:
            journal.record(Ended(cut_short="it was interrupted"))
    journal.record(Ended())


def check_determinism(
    make_subject: Callable[[Path, Path], Subject],
    options: CheckOptions,
    out: Path | None,
    command_line: tuple[str, ...] = (),
    tell: Callable[[str], object] = lambda _: None,
) -> Journal:
    """`make_subject` takes a scratch folder and a folder for logs."""
    varied = parse_vary(options.vary)
    job = Job(steps=options.steps)
    started = Started(kind=RunKind.CHECK, job=job, vary=tuple(varied), strict=options.strict, command_line=command_line)
    with study(started, out) as (journal, scratch):
        subject = make_subject(scratch, journal.folder.logs)
        attach = AttachOptions(
            deterministic=options.deterministic,
            compare=list(options.compare),
            stop_after=options.steps,
            max_passes=options.steps,
            reuses_digests=True,
        )
        runs = run_until_different(subject, options.num_runs, attach)
        for event in runs.events():
            journal.record(event)
        found: Iterable[Event] = ()
        if runs.other and (divergences := runs.pair().first_divergence()):
            found = [first_guess(divergences[0], runs)]
            if not options.no_diagnose:
                tell(f"run {runs.number} differs from run 1; rerunning to find out why")
                deadline = time.monotonic() + parse_duration(options.diagnose_budget)
                found = diagnose(runs, attach, Reruns(subject, runs.number, deadline, tell))
        elif runs.other and not runs.has_failed:
            found = chain(
                reads_of_an_earlier_run(runs.other),
                files_that_differ(runs.first.file_digests, runs.other),
                () if options.no_diagnose else unsorted_listings(subject, runs.first, 1, attach),
            )
        for event in found:
            journal.record(event)
    return journal
