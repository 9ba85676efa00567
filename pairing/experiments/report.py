"""A campaign's answer: which detector is best, and at what cost. As text, as the page, and as CSV."""

import csv
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pairing.errors import UsageError, file_errors
from pairing.experiments.plan import LOCKSTEP, Campaign
from pairing.experiments.tables import CAMPAIGN_FILE, GROUPINGS, OUTCOMES, CampaignTables, Row, read_rows
from pairing.report.exports import inert
from pairing.report.page import report_page
from pairing.report.panels import Table
from pairing.store.folder import REPORT_FILE
from pairing.text import count

_NEEDS = {LOCKSTEP: "a second node", "shadow-replica": "a spare replica's devices"}
_ON_OUTCOMES = "With no guard. Masked: no weight changed. Silent drift: weights changed, with no spike in the loss."
_ON_DETECTORS = (
    "Caught is the share of the faults that changed the weights. Slower is the extra time of a step; for lock-step, "
    "that of its digests alone. The loss gap is to the fault-free run's, at its 90th percentile."
)


def _cell(value: object) -> str:
    return "–" if value is None else f"{value:.3g}" if isinstance(value, float) else str(value)


def as_cells(table: list[Row]) -> list[tuple[str, ...]]:
    return [tuple(name.replace("_", " ") for name in table[0]), *(tuple(map(_cell, row.values())) for row in table)]


def _best_first(tables: CampaignTables) -> list[Row]:
    return sorted(tables.detectors(), key=lambda row: (-row["recall"], row["false_alarms"], row["overhead"]))


def _merits(row: Row, num_harmful: int) -> str:
    needs = f", and it needs {_NEEDS[row['detector']]}" if row["detector"] in _NEEDS else ""
    caught = f"{round(row['recall'] * num_harmful):,} of {count(num_harmful, 'harmful fault')}"
    interval = f"95% interval: {row['recall_low']:.0%} to {row['recall_high']:.0%}"
    what = "its digests alone add" if row["detector"] == LOCKSTEP else "it adds"
    return f"caught {caught} ({interval}); {what} {max(row['overhead'], 0):.0%} to a step's time{needs}"


def answer_of(tables: CampaignTables) -> tuple[str, str, str]:
    """The best detector, its merits, and a sentence on the best that needs no more hardware."""
    best, *others = _best_first(tables)
    if not (harmful := tables.totals()["changed_the_weights"]):
        return "not known", "no fault changed the weights, so there was none to catch", ""
    alone = next((row for row in others if row["detector"] not in _NEEDS), None) if best["detector"] in _NEEDS else None
    aside = f"With no more hardware, the best is {alone['detector']}: it {_merits(alone, harmful)}." if alone else ""
    aside = "No guard that needs no more hardware caught any." if alone and not alone["recall"] else aside
    return best["detector"], f"it {_merits(best, harmful)}", aside


def detector_table(tables: CampaignTables) -> Table:
    as_they_are = {
        "false_alarms": "False alarms",
        "healthy_ranks_accused": "Healthy ranks accused",
        "steps_to_detection": "Steps to detect",
        "loss_gap_p90": "Loss gap",
        "spikes_or_failures": "Spikes or failures",
    }
    header = ("Detector", "Caught (95% interval)", "Slower", "Needs", *as_they_are.values())
    rows = []
    for row in _best_first(tables):
        caught = f"{row['recall']:.0%} ({row['recall_low']:.0%} to {row['recall_high']:.0%})"
        slower, needs = f"{row['overhead']:+.0%}", _NEEDS.get(row["detector"], "nothing")
        rows.append((row["detector"], caught, slower, needs, *(_cell(row[name]) for name in as_they_are)))
    return Table("detectors", "Detectors, the best first", rows, header, _ON_DETECTORS)


def _bars(name: str, title: str, caption: str, table: list[Row], label: str) -> dict[str, Any]:
    series = {outcome: [row[outcome] for row in table] for outcome in OUTCOMES}
    names = [row[label] for row in table]
    return {
        "id": f"by-{name}",
        "title": title,
        "caption": caption,
        "x": "faults",
        "y": name,
        "names": names,
        "series": series,
    }


def _view_of(folder: Path, tables: CampaignTables) -> dict[str, Any]:
    (best, merits, aside), (header, *rows) = answer_of(tables), as_cells(tables.stability())
    bars = [_bars(by, f"Outcomes by {by}", _ON_OUTCOMES, tables.outcomes_by(by), "value") for by in GROUPINGS]
    on_sam = "The same faults, with and without sharpness-aware minimisation (SAM)."
    bars.append(_bars("training", "Outcomes with SAM", on_sam, tables.stability(), "training"))
    totals = Table("facts", "Details", list(zip(*as_cells([tables.totals()]), strict=True)))
    name = f"Fault-injection campaign on the model {tables.campaign.job.model}"
    return {
        "time": time.time(),
        "status": "campaign",
        "host": best,
        "action": merits,
        "reason": aside,
        "run": {"name": name, "folder": str(folder.resolve()), "started": (folder / CAMPAIGN_FILE).stat().st_mtime},
        "injected": True,
        "warnings": [],
        "answer": [asdict(detector_table(tables))],
        "tiles": [],
        "bars": bars,
        "tables": [asdict(Table("stability", "Stability", rows, header, on_sam)), asdict(totals)],
    }


def report_on_campaign(folder: Path) -> None:
    with file_errors(str(folder)):
        try:
            campaign, rows = Campaign.model_validate_json((folder / CAMPAIGN_FILE).read_bytes()), read_rows(folder)
        except ValueError as error:
            raise UsageError(f"{folder}: this campaign's files are damaged, or from a newer Pairing") from error
        if len(rows) < campaign.num_rows:
            done = f"{len(rows):,} of its {campaign.num_rows:,} trials"
            raise UsageError(f"{folder}: the campaign has done {done}; to resume it, give the same --out")
        write_report(folder, CampaignTables(campaign, rows))


def write_report(folder: Path, tables: CampaignTables) -> None:
    for name in ("trials", "detectors", "vulnerability", "stability"):
        table = getattr(tables, name)()
        with (folder / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([table[0], *(map(inert, row.values()) for row in table)])
    (folder / REPORT_FILE).write_text(report_page(_view_of(folder, tables)), encoding="utf-8")
