"""What two runs can agree on and still get wrong: they may rest on this machine's files, or write other ones."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from pairing.attach.launcher import Outcome
from pairing.attach.observations import Seen, read_observations
from pairing.attach.options import AttachOptions, Pin
from pairing.attach.outputs import Output
from pairing.determinism.subjects import Runs, Subject, last_step_of
from pairing.store.events import Warned

MAX_LISTINGS_TRIED = 3


def files_that_differ(earlier: Mapping[str, str], later: Outcome) -> Iterator[Warned]:
    """Tensors and the files named by `--compare` are a mismatch instead."""
    compared = {*later.options.compare, *(save.file for stream in later.streams.values() for save in stream.saves())}
    differing: dict[str, Output] = {
        name: each
        for name, each in later.outputs.items()
        if name not in compared and earlier.get(name, each.digest) != each.digest
    }
    for name, output in list(differing.items())[:1]:
        more = f", and so do {len(differing) - 1:,} more files" * (len(differing) > 1)
        detail = (
            f"{name} differs between the runs{more}. It may only hold times; if it must be the same, pass --compare"
        )
        yield Warned(kind="files-differ", detail=detail, source=output.source)


def reads_of_an_earlier_run(later: Outcome) -> Iterator[Warned]:
    for path, line in read_observations(later.folder, Seen.READ_LEFTOVER)[:1]:
        detail = (
            f"the later run read {later.options.display(path)}, which an earlier run wrote, so the code that made "
            "it was not compared; give each run a fresh folder, such as {run_dir}"
        )
        yield Warned(kind="reads-earlier-run", detail=detail, source=line)


def unsorted_listings(subject: Subject, outcome: Outcome, number: int, attach: AttachOptions) -> Iterator[Warned]:
    """A folder lists alike all day on one machine. So a rerun is handed its entries in reverse."""
    hidden: list[str] = [] if outcome.leftovers else [Pin.LEFTOVER]
    attach = replace(attach, stop_after=attach.stop_after or last_step_of(outcome), pins=hidden, compare=[])
    for (line,) in read_observations(outcome.folder, Seen.LISTED)[:MAX_LISTINGS_TRIED]:
        again = Runs(outcome, subject.run(number, replace(attach, reversed_listing=line)), number)
        if again.other and again.other.streams and again.pair(attach.stop_after).first_divergence():
            detail = "a directory listing is used unsorted, and the tensors change when its order does; sort it"
            yield Warned(kind="unsorted-listing", detail=detail, source=line)
