"""The devices' records as a table, as JSON and as CSV."""

import csv
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TextIO

from pairing.fleet.device_records import DeviceRecord, Entry
from pairing.fleet.notes import Note
from pairing.report.exports import inert
from pairing.report.facts import as_table
from pairing.text import printable
from pairing.verdict.judgement import Verdict

_RUNS_SHOWN = 12
_OF_DEVICE = ("device", "kind", "model", "serial", "uuid", "standing")
_OF_RUN: dict[str, Callable[[Entry], object]] = {
    "date": lambda entry: _date(entry),
    "host": lambda entry: entry.host,
    "core": lambda entry: entry.core,
    "verdict": lambda entry: entry.verdict,
    "seen_once": lambda entry: entry.seen_once,
    "unit": lambda entry: entry.unit,
    "compared": lambda entry: entry.compared,
    "wrong": lambda entry: entry.wrong,
    "error_rate": lambda entry: entry.wrong / entry.compared if entry.compared else None,
    "folder": lambda entry: str(entry.folder),
    "sighting": lambda entry: entry.is_sighting,
    "node": lambda entry: entry.node,
}


def _date(entry: Entry | Note) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(entry.time))


def _standing(record: DeviceRecord | Entry) -> str:
    return record.verdict + (", seen once" if record.seen_once else "")


def _of_device(record: DeviceRecord) -> tuple[object, ...]:
    device, uuid = record.device, record.device.id if record.device.id.startswith("GPU-") else None
    return record.name, device.kind, device.name, device.serial or None, uuid, _standing(record)


def _of_run(entry: Entry) -> dict[str, object]:
    return {column: value_of(entry) for column, value_of in _OF_RUN.items()}


def _compared(record: DeviceRecord) -> Counter[str]:
    totals: Counter[str] = Counter()
    for entry in record.entries:
        totals[entry.unit] += entry.compared
    return +totals


def _overview(record: DeviceRecord) -> dict[str, Any]:
    return dict(zip(_OF_DEVICE, _of_device(record), strict=True)) | {
        "verdict": record.verdict,
        "seen_once": record.seen_once,
        "hosts": list(dict.fromkeys(entry.host for entry in record.entries)),
        "first": _date(record.entries[0]),
        "last": _date(record.entries[-1]),
        "compared": _compared(record),
        "verdicts": Counter(entry.verdict for entry in record.entries),
        "sightings": sum(entry.is_sighting for entry in record.entries),
    }


def as_json(record: DeviceRecord) -> dict[str, Any]:
    notes = [{"date": _date(note), "text": note.text} for note in record.notes]
    return _overview(record) | {"notes": notes, "runs": [_of_run(entry) for entry in record.entries]}


def write_csv(records: Sequence[DeviceRecord], file: TextIO) -> None:
    """A row for each device in each run."""
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow((*_OF_DEVICE, *_OF_RUN, "notes"))
    for record in records:
        notes = "; ".join(f"{_date(note)} {note.text}" for note in record.notes)
        writer.writerows(map(inert, (*_of_device(record), *_of_run(entry).values(), notes)) for entry in record.entries)


def as_lines(records: Sequence[DeviceRecord]) -> Iterator[str]:
    """A row for each device, and then the notes and runs of each that was ever in doubt or has a note."""
    header = ("device", "model", "standing", "hosts", "first", "last", "compared", "verdicts")
    yield from as_table([header, *map(_row, records)])
    for record in records:
        if record.notes or record.verdict not in (Verdict.MATCH, Verdict.INCONCLUSIVE):
            shown = [each for place, each in enumerate(reversed(record.entries)) if each.wrong or place < _RUNS_SHOWN]
            left_out = len(record.entries) - len(shown)
            aside = f" ({left_out:,} older runs with no error are left out)" if left_out else ""
            yield f"\n{printable(record.name)}: {_standing(record)}{aside}"
            yield from (f"  {_date(note)}  note: {printable(note.text)}" for note in reversed(record.notes))
            yield from (f"  {line}" for line in as_table(map(_run_row, reversed(shown))))
    sightings = [(record.name, *_run_row(each)) for record in records for each in record.entries if each.is_sighting]
    if sightings:
        yield "\nSightings, which are no convictions. A script gave an odd result here once, as its software may have:"
        yield from (f"  {line}" for line in as_table(sightings))


def _row(record: DeviceRecord) -> tuple[str, ...]:
    found = _overview(record)
    hosts, first_day, last_day = ", ".join(found["hosts"]), found["first"][:10], found["last"][:10]
    counts = _listed(found["compared"]), _listed(found["verdicts"])
    return record.name, record.device.name, found["standing"], hosts, first_day, last_day, *counts


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {what}" for what, count in counts.items())


def _run_row(entry: Entry) -> tuple[str, ...]:
    rate = f" ({entry.wrong / entry.compared:.2%})" if entry.wrong else ""
    name, core = entry.node or entry.host, "" if entry.core is None else f" core {entry.core}"
    where = name.removesuffix(core) + core
    wrong = f"{entry.wrong:,} of {entry.compared:,} {entry.unit} differed{rate}"
    return _date(entry), where, _standing(entry), wrong, str(entry.folder)
