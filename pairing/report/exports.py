"""Every series of a run, as CSV."""

import csv
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path

from pairing.compare.mismatch import Mismatch
from pairing.compare.tallies import Tally, total_of
from pairing.probe.keys import Role
from pairing.store.events import Alarm, Detected, Event, Step
from pairing.store.folder import RunFolder
from pairing.store.series import frequency_of
from pairing.store.state import RunState
from pairing.verdict.sweep import judge_nodes

_HEADERS = {
    "steps": (
        *("step", "time", "seconds", "waiting_seconds", "reference_loss", "suspect_loss", "tensors_compared"),
        *("elements_compared", "tensors_mismatched", "elements_mismatched", "frequency", "severity"),
        *("noise_to_signal", "drift", "wire_bytes"),
    ),
    "mismatch_totals": ("step", *Tally._fields),
    "mismatches": ("step", "rank", "phase", "site", "micro_batch", "occurrence", "elements", "severity"),
    "flipped_bits": ("step", "rank", "phase", "site", "dtype", "bit", "set", "cleared"),
    "alarms": ("step", "guard", "outcome", "fault_step", "rank", "phase", "site"),
    "drift_by_layer": ("step", "layer", "distance"),
}
_SWEEP_HEADERS = {
    "nodes": ("node", "host", "verdict", "rounds_compared", "rounds_differing", "reason"),
    "differing_rounds": ("node", "round", "digest"),
}


def _rows(event: Event) -> Iterator[tuple[str, Iterable[object]]]:
    if isinstance(event, Step):
        compared, wrong = total_of(event.compared), total_of(event.mismatched)
        timing, losses = (event.time, event.seconds, event.waiting_seconds), map(event.losses.get, Role)
        counts = compared.tensors, compared.elements, wrong.tensors, wrong.elements
        figures = frequency_of(event), wrong.severity, event.noise_to_signal, event.drift, event.wire_bytes
        yield "steps", (event.step, *timing, *losses, *counts, *figures)
        yield from (("mismatch_totals", (event.step, *tally)) for tally in event.mismatched)
        yield from (("drift_by_layer", (event.step, *item)) for item in event.drift_by_layer.items())
    elif isinstance(event, Alarm):
        yield "alarms", event.model_dump(exclude={"event"}).values()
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


def _rows_of_sweep(state: RunState) -> Iterator[tuple[str, Iterable[object]]]:
    for node, judgement in judge_nodes(state).items():
        yield (
            "nodes",
            (node.name, node.host, judgement.verdict, node.rounds_compared, len(node.dissent), judgement.reason),
        )
        yield from (
            ("differing_rounds", (node.name, place, f"0x{digest:016x}")) for place, digest in node.dissent.items()
        )


def write_csv(folder: RunFolder, state: RunState) -> Path:
    (target := folder.path / "csv").mkdir(exist_ok=True)
    of_events = (row for event in _with_unmeasured_mismatches(folder.events()) for row in _rows(event))
    headers, rows = (_SWEEP_HEADERS, _rows_of_sweep(state)) if state.sweep else (_HEADERS, of_events)
    with ExitStack() as stack:
        writers = {
            name: csv.writer(stack.enter_context((target / f"{name}.csv").open("w", newline="", encoding="utf-8")))
            for name in headers
        }
        for name, row in chain(headers.items(), rows):
            writers[name].writerow(map(inert, row))
    return target
