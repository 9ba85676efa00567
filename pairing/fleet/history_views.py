"""The devices' records as a table, as JSON and as CSV."""

import csv
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

from pairing.fleet.device_records import DeviceRecord, Entry
from pairing.report.exports import inert
from pairing.report.facts import as_table
from pairing.text import printable
from pairing.verdict.judgement import Verdict

_RUNS_SHOWN = 12
_OF_DEVICE = ("device", "kind", "model", "serial", "uuid", "standing")
_OF_RUN = (
    "date",
    "host",
    "core",
    "verdict",
    "seen_once",
    "unit",
    "compared",
    "wrong",
    "error_rate",
    "folder",
    "sighting",
)


def _date(entry: Entry) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(entry.time))


def _standing(record: DeviceRecord) -> str:
    return record.verdict + (", seen once" if record.seen_once else "")


def _of_device(record: DeviceRecord) -> tuple[object, ...]:
    device, uuid = record.device, record.device.id if record.device.id.startswith("GPU-") else None
    return record.name, device.kind, device.name, device.serial or None, uuid, _standing(record)


def _of_run(entry: Entry) -> tuple[object, ...]:
    counts = entry.unit, entry.compared, entry.wrong, entry.wrong / entry.compared if entry.compared else None
    return (
        _date(entry),
        entry.host,
        entry.core,
        entry.verdict,
        entry.seen_once,
        *counts,
        str(entry.folder),
        entry.is_sighting,
    )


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
    return _overview(record) | {"runs": [dict(zip(_OF_RUN, _of_run(entry), strict=True)) for entry in record.entries]}


def write_csv(records: Sequence[DeviceRecord], file: TextIO) -> None:
    """A row for each device in each run."""
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow((*_OF_DEVICE, *_OF_RUN))
    for record in records:
        writer.writerows(map(inert, (*_of_device(record), *_of_run(entry))) for entry in record.entries)


def as_lines(records: Sequence[DeviceRecord]) -> Iterator[str]:
    """A row for each device, and then the runs of each that was ever in doubt."""
    yield from as_table(
        [("device", "model", "standing", "hosts", "first", "last", "compared", "verdicts"), *map(_row, records)]
    )
    for record in records:
        if record.verdict not in (Verdict.MATCH, Verdict.INCONCLUSIVE):
            shown = [each for place, each in enumerate(reversed(record.entries)) if each.wrong or place < _RUNS_SHOWN]
            left_out = len(record.entries) - len(shown)
            yield (
                f"\n{printable(record.name)}: {_standing(record)}"
                + (f" ({left_out:,} older runs with no error are left out)" if left_out else "")
            )
            yield from (f"  {line}" for line in as_table(map(_run_row, reversed(shown))))
    if sightings := [
        (record.name, *_run_row(each)) for record in records for each in record.entries if each.is_sighting
    ]:
        yield "\nSightings, which are no convictions. A script gave an odd result here once, as its software may have:"
        yield from (f"  {line}" for line in as_table(sightings))


def _row(record: DeviceRecord) -> tuple[str, ...]:
    found = _overview(record)
    counts = [
        ", ".join(f"{count:,} {what}" for what, count in found[name].items()) for name in ("compared", "verdicts")
    ]
    return (
        record.name,
        record.device.name,
        found["standing"],
        ", ".join(found["hosts"]),
        found["first"][:10],
        found["last"][:10],
        *counts,
    )


def _run_row(entry: Entry) -> tuple[str, ...]:
    rate = f" ({entry.wrong / entry.compared:.2%})" if entry.wrong else ""
    where = entry.host + (f" core {entry.core}" if entry.core is not None else "")
    wrong = f"{entry.wrong:,} of {entry.compared:,} {entry.unit} differed{rate}"
    return _date(entry), where, entry.verdict + (", seen once" if entry.seen_once else ""), wrong, str(entry.folder)
