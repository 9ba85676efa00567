"""A campaign's rows, and the tables that follow from them."""

import json
import math
from collections import Counter, defaultdict
from pathlib import Path
from statistics import fmean, median
from typing import Any

from pairing.attribution.operator_tests import ErrorRate
from pairing.experiments.plan import LOCKSTEP, SAM, UNGUARDED, Campaign

CAMPAIGN_FILE, ROWS_FILE = "campaign.json", "rows.jsonl"
OUTCOMES = ("masked", "silent drift", "loss spike", "failed training")
GROUPINGS = ("site", "phase", "bit", "elements")
Row = dict[str, Any]
_SPIKE, _FAILURE = 1.1, 1.5


def read_rows(folder: Path) -> list[Row]:
    """Less a last line that a kill cut short."""
    path = folder / ROWS_FILE
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def _excess(row: Row) -> list[float]:
    ratios = (loss / clean for loss, clean in zip(row["losses"], row["clean_losses"], strict=True))
    return [ratio if math.isfinite(ratio) else math.inf for ratio in ratios]


def outcome_of(row: Row) -> str:
    """Against the fault-free run, step by step."""
    if _excess(row)[-1] > _FAILURE or not math.isfinite(row["drift"]):
        return "failed training"
    return "loss spike" if max(_excess(row)) > _SPIKE else "silent drift" if row["changed"] else "masked"


def _count_outcomes(rows: list[Row]) -> dict[str, int]:
    counts = Counter(map(outcome_of, rows))
    return {each: counts[each] for each in OUTCOMES}


def _gap(row: Row) -> float:
    gap = abs(row["losses"][-1] - row["clean_losses"][-1])
    return gap if math.isfinite(gap) else math.inf


def _high(values: list[float]) -> float:
    """The 90th percentile. Most faults do next to nothing and a few give infinity, so a mean says little."""
    return sorted(values)[int(0.9 * (len(values) - 1))] if values else 0.0


class CampaignTables:
    def __init__(self, campaign: Campaign, rows: list[Row]) -> None:
        self.campaign = campaign
        self._other = {(row["arm"], row["number"]): row for row in rows if isinstance(row["number"], str)}
        self._arms: dict[str, dict[int, Row]] = defaultdict(dict)
        for row in rows:
            if isinstance(row["number"], int):
                self._arms[row["arm"]][row["number"]] = row
        self._harmful = [number for number, row in self._arms[UNGUARDED].items() if row["changed"]]

    def trials(self) -> list[Row]:
        fields = ("arm", "number", "step", "rank", "phase", "site", "bit", "elements", "drift")
        return [
            {name: row[name] for name in fields}
            | {"outcome": outcome_of(row), "loss_gap": _gap(row), "steps_to_detection": self._delay(row)}
            for arm in self._arms.values()
            for row in arm.values()
        ]

    def detectors(self) -> list[Row]:
        """Recall is over the faults that changed the unguarded run's weights."""
        return [self._detector(name) for name in (LOCKSTEP, *self.campaign.guards)]

    def _detector(self, name: str) -> Row:
        is_lockstep = name == LOCKSTEP
        arm = UNGUARDED if is_lockstep else name
        rows = [self._arms[arm][number] for number in self._harmful]
        delays = [delay for row in rows if (delay := self._delay(row)) is not None]
        false = [alarm for alarm in self._other["all", "clean"]["alarms"] if alarm["guard"] == name]
        accused = [(alarm, row["rank"]) for row in self._arms[arm].values() for alarm in row["alarms"]]
        accused += [(alarm, None) for alarm in false]
        wrongly_accused = sum(alarm["rank"] not in (None, rank) for alarm, rank in accused)
        low, high = map(float, ErrorRate(len(rows), len(delays)).interval)
        return {
            "detector": name,
            "recall": len(delays) / max(len(rows), 1),
            "recall_low": low,
            "recall_high": high,
            "false_alarms": self._other[LOCKSTEP, "clean"]["differ"] if is_lockstep else len(false),
            "healthy_ranks_accused": None if is_lockstep else wrongly_accused,
            "steps_to_detection": fmean(delays) if delays else None,
            "overhead": self._other[arm, "overhead"]["ratio"] - 1,
            "loss_gap_p90": None if is_lockstep else _high([_gap(row) for row in rows]),
            "spikes_or_failures": None if is_lockstep else sum(outcome_of(row) in OUTCOMES[2:] for row in rows),
        }

    def vulnerability(self) -> list[Row]:
        return [row for by in GROUPINGS for row in self.outcomes_by(by)]

    def outcomes_by(self, by: str) -> list[Row]:
        groups = defaultdict(list)
        for row in self._arms[UNGUARDED].values():
            groups[f"{row['phase']} {row['site']}" if by == "site" else str(row[by])].append(row)
        values = sorted(groups, key=lambda value: value.zfill(9) if value.isdecimal() else value)
        return [{"by": by, "value": value, **_count_outcomes(groups[value])} for value in values]

    def stability(self) -> list[Row]:
        table = []
        for arm, training in ((UNGUARDED, "plain"), (SAM, "with SAM")):
            rows = list(self._arms[arm].values())
            drifts = [row["drift"] for row in rows if row["changed"] and math.isfinite(row["drift"])]
            gaps = [_gap(row) for row in rows if row["changed"]]
            figures = {"median_drift": median(drifts or [0.0]), "loss_gap_p90": _high(gaps)}
            table.append({"training": training, **_count_outcomes(rows), **figures})
        return table

    def totals(self) -> Row:
        rows = list(self._arms[UNGUARDED].values())
        failures = [row for row in rows if outcome_of(row) == "failed training"]
        seen = [row for row in rows if row["first_probe"]]
        changed = [row for row in rows if row.get("first_changed")]  # Some stored campaigns lack it.
        return {
            "faults": len(rows),
            "changed_the_weights": len(self._harmful),
            "changed_a_probe": len({row["number"] for row in changed + seen}),
            "found_at_the_first_changed_probe": sum(row["first_probe"] == row["first_changed"] for row in changed),
            "found_at_the_next_probe": sum(map(_is_next_probe, seen)),
            "failures": len(failures),
            "failures_shown_by_the_next_loss": sum(max(_excess(row)[:2]) > _SPIKE for row in failures),
            "clean_steps": self.campaign.clean_steps,
        }

    @staticmethod
    def _delay(row: Row) -> int | None:
        steps = [alarm["step"] for alarm in row["alarms"] if alarm["outcome"] == "corruption"]
        steps += row["first_probe"][:1] if row["first_probe"] else []
        return int(min(steps) - row["step"]) if steps else None


def _is_next_probe(row: Row) -> bool:
    """The fault's own probe or, for a matmul, that of the attention or MLP around it."""
    step, phase, site = row["first_probe"]
    planted = row["spec"].partition(",")[0].removeprefix("site=")
    return (step, phase) == (row["step"], row["phase"]) and site in (planted, planted.rpartition(".")[0])
