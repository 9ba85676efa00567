"""The numbers behind a run's plots."""

import base64
import math
import zlib
from collections import Counter
from typing import Any

import numpy as np

from pairing.probe.keys import Phase
from pairing.report.facts import culprits_bit_errors
from pairing.store.series import MAX_LAYERS
from pairing.store.state import RunState
from pairing.verdict.judgement import Culprit


def plots_of(state: RunState, culprit: Culprit | None, heat: str | None) -> dict[str, Any]:
    series, (errors, whose) = state.series, culprits_bit_errors(state, culprit)
    flips: Counter[tuple[int, str, str]] = Counter()
    for (_, bit, part, direction), count in errors.flips.items():
        flips[bit, part, direction] += count
    return {
        "width": series.width,
        "buckets": series.num_buckets,
        "last_step": state.training.last_step.step if state.training.last_step else 0,
        "sides": {role: state.kind.name_of(role) if state.compares else "loss" for role in state.kind.roles},
        "lines": {name: list(map(_plain, line[: series.num_buckets])) for name, line in series.lines.items()},
        "counts": heat or "firsts",
        "apart_since": state.findings.apart_since,
        "ranks": state.num_ranks,
        "phases": list(Phase),
        "heat": _heat(state) if heat else None,
        "flips": [[*key, count] for key, count in sorted(flips.items())],
        "flips_are": whose,
    }


def _plain(value: float | None) -> float | str | None:
    return value if value is None else float(f"{value:.6g}") if math.isfinite(value) else "not finite"


def _heat(state: RunState) -> dict[str, Any] | None:
    """Every rank's and phase's, so that a filter needs no server: [key, row, bucket] as deflated 32-bit counts."""
    if not (heat := state.series.heat):
        return None
    lit = np.flatnonzero(np.any([counts.any(axis=1) for counts in heat.values()], axis=0))
    num_rows = max(int(lit.max(initial=0)), min(state.handshake.num_layers, MAX_LAYERS)) + 1
    packed = np.stack([counts[:num_rows, : state.series.num_buckets] for counts in heat.values()]).astype("<u4")
    return {
        "keys": list(heat),
        "rows": num_rows,
        "counts": base64.b64encode(zlib.compress(packed.tobytes(), 1)).decode(),
    }
