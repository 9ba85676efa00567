"""The run's state as Prometheus metrics."""

from collections.abc import Iterator
from itertools import product

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from pairing.job.keys import Phase
from pairing.results.events import Tally
from pairing.results.state import RunState
from pairing.results.totals import Total
from pairing.results.verdict import Verdict, judge

_KINDS = ("attention", "mlp", "other")
Samples = dict[tuple[object, ...], float]


def _group(tally: Tally) -> tuple[object, ...]:
    return tally.rank, tally.phase, tally.kind if tally.kind in _KINDS else "other"


class RunCollector(Collector):
    def __init__(self, state: RunState, pair: str) -> None:
        self._state, self._pair = state, pair

    def collect(self) -> Iterator[Metric]:
        state, step = self._state, self._state.last_step
        yield self._one("steps_total", "Optimizer steps that all ranks have completed.", state.steps)
        yield self._one("wire_bytes_total", "Bytes through the coordinator, both ways.", step.wire_bytes if step else 0)
        yield self._one(
            "last_comparison_timestamp_seconds",
            "When the latest step was compared; 0 before the first.",
            step.time if step and state.paired else 0,
        )
        yield self._one("injected", "1 if faults were planted, so that the run is a drill.", bool(state.injected))
        verdict = judge(state).verdict
        yield self._many(
            "verdict",
            "1 for the verdict so far.",
            ("verdict",),
            {(each,): each is verdict for each in Verdict},
        )
        losses: Samples = {(role,): series[-1] for role, series in state.losses.items() if series}
        yield self._many("loss", "The latest step's loss.", ("role",), losses)
        if state.wcnts is not None and step:
            yield self._one("noise_to_signal_ratio", "The latest step's gradient noise.", step.noise_to_signal or 0)
            yield self._one("worst_noise_to_signal_ratio", "The run's worst gradient noise (WCNTS).", state.wcnts)
        if state.last_drift:
            yield self._one("drift", "The latest distance between the sides' parameters.", state.last_drift.drift or 0)
        yield from self._comparisons()

    def _comparisons(self) -> Iterator[Metric]:
        """Every series exists from the start, so that `increase()` sees the first mismatch."""
        state, labels = self._state, ("rank", "phase", "kind")
        num_ranks = max(state.job.num_ranks, *map(len, state.ranks.values()))
        zeros = dict.fromkeys(product(range(num_ranks), Phase, _KINDS), Total())
        mismatched = zeros | state.mismatched.by(_group)
        for outcome, totals in (("compared", zeros | state.compared.by(_group)), ("mismatched", mismatched)):
            for unit in ("tensors", "elements"):
                counts: Samples = {group: getattr(total, unit) for group, total in totals.items()}
                yield self._many(f"{unit}_{outcome}_total", f"{unit.title()} {outcome}.", labels, counts)
        severities: Samples = {group: total.severity or 0 for group, total in mismatched.items()}
        yield self._many("mismatch_severity", "The worst mean relative error of a tensor so far.", labels, severities)

    def _one(self, name: str, help_text: str, value: float) -> Metric:
        return self._many(name, help_text, (), {(): value})

    def _many(self, name: str, help_text: str, labels: tuple[str, ...], samples: Samples) -> Metric:
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = kind(f"pairing_{name}", help_text, labels=("pair", *labels))
        for values, value in samples.items():
            family.add_metric((self._pair, *map(str, values)), value)
        return family
