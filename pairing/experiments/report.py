"""Writes a campaign's tables as CSV, and as one HTML file with plots."""

import csv
from html import escape
from pathlib import Path
from typing import Any

import plotly.graph_objects as go

from pairing.experiments.findings import OUTCOMES, CampaignTables, Row
from pairing.report.exports import inert

_COLOURS = ("#c9ced6", "#5cb3f0", "#f08a24", "#6b0f1a")
_STYLE = (
    "body{font:14px system-ui;max-width:1100px;margin:auto;padding:16px}td,th{padding:3px 12px 3px 0;text-align:left}"
)


def as_cells(table: list[Row]) -> list[tuple[str, ...]]:
    def cell(value: object) -> str:
        return "–" if value is None else f"{value:.3g}" if isinstance(value, float) else str(value)

    return [tuple(name.replace("_", " ") for name in table[0]), *(tuple(map(cell, row.values())) for row in table)]


def _html(table: list[Row]) -> str:
    tags = ["th", *["td"] * len(table)]
    rows = (
        "".join(f"<{tag}>{escape(each)}</{tag}>" for each in row)
        for tag, row in zip(tags, as_cells(table), strict=True)
    )
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"


def _outcomes(table: list[Row], label: str) -> list[Any]:
    names = [escape(row[label]) for row in table]
    return [
        go.Bar(y=names, x=[row[outcome] for row in table], name=outcome, orientation="h", marker_color=colour)
        for outcome, colour in zip(OUTCOMES, _COLOURS, strict=True)
    ]


def _plot(traces: list[Any], axis: str, with_library: bool = False) -> str:
    layout = {"barmode": "stack", "template": "plotly_white", "margin": {"t": 10, "b": 40}, "xaxis_title": axis}
    figure = go.Figure(traces).update_layout(layout, yaxis_type="category", height=130 + 26 * len(traces[0].y))
    return str(figure.to_html(full_html=False, include_plotlyjs=with_library, config={"displayModeBar": False}))


def write_report(folder: Path, tables: CampaignTables) -> None:
    detectors, vulnerability, stability = tables.detectors(), tables.vulnerability(), tables.stability()
    files = {"trials": tables.trials(), "detectors": detectors, "vulnerability": vulnerability, "stability": stability}
    for name, table in files.items():
        with (folder / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([table[0], *(map(inert, row.values()) for row in table)])

    errors = {
        "array": [row["recall_high"] - row["recall"] for row in detectors],
        "arrayminus": [row["recall"] - row["recall_low"] for row in detectors],
    }
    names, recalls = ([row[column] for row in detectors] for column in ("detector", "recall"))
    recall = go.Bar(y=names, x=recalls, error_x=errors, orientation="h")
    parts = ["<h1>Fault-injection campaign</h1><p>Every fault here was injected.</p>", _html([tables.totals()])]
    parts += ["<h2>Detectors</h2>", _plot([recall], "recall, with its 95% interval", with_library=True)]
    parts.append(_html(detectors))
    for by in ("site", "phase", "bit", "elements"):
        rows = [row for row in vulnerability if row["by"] == by]
        parts += [f"<h2>Unguarded outcomes by {by}</h2>", _plot(_outcomes(rows, "value"), "faults")]
    parts += ["<h2>Sharpness-aware minimisation</h2>", _plot(_outcomes(stability, "training"), "faults")]
    parts.append(_html(stability))
    head = f'<!doctype html><meta charset="utf-8"><title>Pairing campaign</title><style>{_STYLE}</style>'
    (folder / "report.html").write_text(head + "".join(parts), encoding="utf-8")
