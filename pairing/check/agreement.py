"""What two runs can agree on and still get wrong: they may rest on this machine's files, or write other ones."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from pairing.check import causes
from pairing.check.shared_generators import shared_generator
from pairing.check.subjects import Runs, last_step_of
from pairing.compare.mismatch import Mismatch
from pairing.script.launch.flaws import Unsettled, first_with_an_effect, unequal_buffers
from pairing.script.launch.observations import Seen, read_observations
from pairing.script.launch.relaunch import Launch, as_rerun
from pairing.script.launch.runner import Outcome
from pairing.store.diagnoses import Flawed, Warned
from pairing.store.from_streams import StreamPair

MAX_SETTLING = 27
"""The launches that `shared_flaws` takes to bisect a thousand buffers and a thousand listings, and try a race."""


def files_that_differ(pair: StreamPair, earlier: Mapping[str, str], later: Outcome) -> Iterator[Warned]:
    """Tensors and arrays are a mismatch instead unless that is allowed, and so is a file that `--compare` names."""
    if not pair.compares_saves and (saved := replace(pair, compares_saves=True).output_mismatches()):
        detail = f"{saved[0].mismatch.site} differs between the runs"
        yield Warned(kind="files-differ", detail=detail, source=saved[0].source)
        return
    compared = {*later.options.saving.files, *later.saved_files}
    changed = (name for name, digest in later.file_digests.items() if earlier.get(name, digest) != digest)
    if differing := [name for name in changed if name not in compared]:
        output = later.outputs[differing[0]]
        detail = f"{differing[0]} differs between the runs"
        detail += f", and so do {len(differing) - 1:,} more files" if len(differing) > 1 else ""
        detail += "" if output.is_array else ". It may only hold times; if it must be the same, pass --compare"
        yield Warned(kind="files-differ", detail=detail, source=output.source)


def cache_read_by(later: Outcome) -> str | None:
    """A file that an earlier run wrote, and that may have let this one skip some work."""
    asked_for = (path for _, path, _ in read_observations(later.folder, Seen.READ_LEFTOVER, Seen.FOUND_LEFTOVER))
    return next(map(later.options.scratch.display, (*asked_for, *later.leftovers)), None)


def reads_of_an_earlier_run(later: Outcome) -> Iterator[Warned]:
    for path, line in read_observations(later.folder, Seen.READ_LEFTOVER)[:1]:
        detail = (
            f"the later run read {later.options.scratch.display(path)}, which an earlier run wrote, "
            "so the code that made it was not compared; give each run a fresh folder, such as {run_dir}"
        )
        yield Warned(kind="reads-earlier-run", detail=detail, source=line)


def shared_flaws(outcome: Outcome, launch: Launch) -> Iterator[Flawed | Warned]:
    """Those that take a rerun to show."""
    yield from unequal_buffers(outcome, launch)
    yield from _unsorted_listing(outcome, launch)
    yield from shared_generator(outcome, launch)


def _unsorted_listing(outcome: Outcome, launch: Launch) -> Iterator[Flawed | Warned]:
    """A folder lists alike all day on one machine. So a rerun is handed its entries in reverse."""
    lines = [line for (line,) in read_observations(outcome.folder, Seen.LISTED)]
    last = outcome.options.limit.step or last_step_of(outcome)
    seen: list[Mismatch] = []

    def change_the_tensors(reversed_lines: Sequence[str]) -> bool:
        again = launch(as_rerun(outcome.options, last).with_pins(reversed_listings=list(reversed_lines)))
        found = Runs(outcome, again, 1).pair(last).first_divergence() if again.streams else []
        seen.extend(each.mismatch for each in found[:1])
        return bool(found)

    try:
        if line := first_with_an_effect(lines, change_the_tensors):
            # A script that differs only now and then would seldom give just that other value again.
            is_confirmed = change_the_tensors([line]) and seen[-1] == seen[-2]
            evidence = "" if is_confirmed else "a second such rerun did not give the same"
            yield Flawed(mismatch=seen[0], cause=causes.cause(causes.LISTING, is_confirmed, evidence), source=line)
    except Unsettled:
        detail = "a directory is listed, and a rerun differs in either order. So the order's effect is not known"
        yield Warned(kind="unsorted-listing", detail=detail, source=lines[0])
