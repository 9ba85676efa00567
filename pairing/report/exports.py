"""Every series of a run, as CSV."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path

from pairing.compare.mismatch import Mismatch
from pairing.compare.tallies import Tally, total_of
from pairing.probe.keys import Role
from pairing.record import Event
from pairing.report.run_view import view_for
from pairing.store.events import Detected, Step
from pairing.store.folder import RunFolder
from pairing.store.kinds import RunKind
from pairing.store.state import RunState

_HEADERS: dict[str, Sequence[str]] = {
    "steps": (
        *("step", "time", "seconds", "waiting_seconds", "reference_loss", "suspect_loss", "tensors_compared"),
        *("elements_compared", "tensors_mismatched", "elements_mismatched", "frequency", "severity"),
        *("noise_to_signal", "drift", "wire_bytes"),
    ),
    "mismatch_totals": ("step", *Tally._fields),
    "mismatches": ("step", "rank", "phase", "site", "micro_batch", "occurrence", "elements", "severity"),
    "flipped_bits": ("step", "rank", "phase", "site", "dtype", "bit", "set", "cleared"),
    "drift_by_layer": ("step", "layer", "distance"),
}


def _rows(state: RunState, event: Event) -> Iterator[tuple[str, Iterable[object]]]:
    if isinstance(event, Step):
        compared, wrong = total_of(event.compared), total_of(event.mismatched)
        timing, losses = (event.time, event.seconds, event.waiting_seconds), map(event.losses.get, Role)
        counts = compared.tensors, compared.elements, wrong.tensors, wrong.elements
        frequency = state.findings.frequency_in(event)
        figures = frequency, wrong.severity, event.noise_to_signal, event.drift, event.wire_bytes
        yield "steps", (event.step, *timing, *losses, *counts, *figures)
        yield from (("mismatch_totals", (event.step, *tally)) for tally in event.mismatched)
        yield from (("drift_by_layer", (event.step, *item)) for item in event.drift_by_layer.items())
    elif isinstance(event, Mismatch):
        place, found = (event.step, event.rank, event.phase, event.site), event.difference
        yield (
            "mismatches",
            (*place, event.micro_batch, event.occurrence, found and found.elements, found and found.severity),
        )
        for bit, flips in enumerate(zip(found.bits_set, found.bits_cleared, strict=True) if found else ()):
            if found and any(flips):
                yield "flipped_bits", (*place, found.dtype, bit, *flips)


def _with_unmeasured_mismatches(events: Iterable[Event]) -> Iterator[Event]:
    """Those whose run ended before their tensor was fetched come last."""
    detected = {}
    for event in events:
        if isinstance(event, Detected):
            detected[event.mismatch.order, event.mismatch.rank] = event.mismatch
        elif isinstance(event, Mismatch):
            detected.pop((event.order, event.rank), None)
        yield event
    yield from detected.values()


def inert(cell: object) -> object:
    """A spreadsheet would run a name that begins like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def write_csv(folder: RunFolder, state: RunState) -> Path:
    (target := folder.path / "csv").mkdir(exist_ok=True)
    view = view_for(state)
    headers, rows = dict(view.csv_headers), view.csv_rows()
    if view.has_steps:  # Every such run gets the same files, so that one script reads them all.
        headers = _HEADERS | {k: v for kind in RunKind if kind.view.has_steps for k, v in kind.view.csv_headers.items()}
        rows = chain(rows, (row for x in _with_unmeasured_mismatches(folder.events()) for row in _rows(state, x)))
    with ExitStack() as stack:
        writers = {
            name: csv.writer(stack.enter_context((target / f"{name}.csv").open("w", newline="", encoding="utf-8")))
            for name in headers
        }
        for name, row in chain(headers.items(), rows):
            writers[name].writerow(map(inert, row))
    return target
