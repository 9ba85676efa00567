"""The run's state as Prometheus metrics. Every counter exists at zero, so `increase()` sees its first step up."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from itertools import chain, product, starmap
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from pairing.attribution.attributions import attributions_of
from pairing.compare.tallies import Tally, Total
from pairing.probe.keys import Phase
from pairing.report.liveness import Liveness
from pairing.report.present import present_of
from pairing.report.run_view import RunView, view_for
from pairing.store.series import MAX_LAYERS
from pairing.store.state import RunState
from pairing.verdict.judgement import Verdict

_KINDS = ("attention", "mlp", "other")
_DIRECTIONS = {"0→1": "set", "1→0": "cleared"}
# As in DCGM's metrics, so that the two join. Its exporter has both spellings in the field, by its version.
HOST_LABELS = ("hostname", "Hostname")
DEVICE_LABELS = ("role", "rank", *HOST_LABELS, "UUID")


def _group(tally: Tally) -> tuple[int, Phase, str]:
    return tally.rank, tally.phase, tally.kind if tally.kind in _KINDS else "other"


class RunCollector(Collector):
    def __init__(self, state: RunState, liveness: Callable[[], Liveness], pair: str) -> None:
        self._state, self._liveness, self._pair = state, liveness, pair

    def collect(self) -> Iterator[Metric]:
        view = view_for(state := self._state)
        yield from chain(self._life(state, view.mode), self._findings(view), starmap(self._many, view.measures()))
        if view.has_steps:
            yield from chain(self._training(state), self._comparisons(state), self._origins(state))

    def _life(self, state: RunState, mode: str) -> Iterator[Metric]:
        training, step = state.training, state.training.last_step
        run = {(mode, str(bool(state.injected)).lower()): 1}
        yield self._many("run_info", "The run. With injected faults it is a drill.", ("mode", "injected"), run)
        now = present_of(state, liveness := self._liveness())
        yield self._one("running", "1 until the run has ended.", not now.is_over)
        is_stalled = now.life in ("stalled", "restarting") or bool(liveness.warning)
        yield self._one("stalled", "1 while a worker is silent, or no rank makes progress.", is_stalled)
        yield self._one("steps_total", "Optimizer steps that all ranks have completed.", training.steps)
        yield self._one("step_seconds_total", "Time spent in those steps.", training.stepping_seconds)
        yield self._one("waiting_seconds_total", "The part of it that the suspect idled.", training.waiting_seconds)
        yield self._one("wire_bytes_total", "Bytes through the coordinator, both ways.", step.wire_bytes if step else 0)
        latest = step.time if step and state.compares else 0
        yield self._one("last_comparison_timestamp_seconds", "When the latest step was compared, or 0.", latest)
        ranks = (joined for of_side in state.handshake.ranks.values() for joined in of_side.values())
        devices = {
            (each.role, each.rank, each.host, each.host, device.id): 1 for each in ranks for device in each.devices
        }
        yield self._many("device_info", "The device of each rank.", DEVICE_LABELS, devices)

    def _findings(self, view: RunView) -> Iterator[Metric]:
        state, judgement = view.state, view.judgement
        verdicts = {(each,): each is judgement.verdict for each in Verdict}
        yield self._many(
            "verdict", "1 for the verdict so far; a clean run is inconclusive until it ends.", ("verdict",), verdicts
        )
        is_running = bool(attributions_of(state).under_way)
        yield self._one("attribution_running", "1 while the faulty operator and side are looked for.", is_running)
        if (culprit := judgement.culprit) and view.has_steps:
            who = culprit.role, culprit.rank, culprit.host, culprit.host, culprit.device and culprit.device.id
            yield self._many(
                "culprit_info", "The node, and if known the device, that is at fault.", DEVICE_LABELS, {who: 1}
            )
        if first := state.findings.first:
            place = {(first.rank, first.mismatch.phase, first.mismatch.site): first.mismatch.step}
            yield self._many("first_divergence_step", "Where the sides first differ.", ("rank", "phase", "site"), place)

    def _training(self, state: RunState) -> Iterator[Metric]:
        training = state.training
        losses = {(role,): series[-1] for role, series in training.losses.items() if series}
        yield self._many("loss", "The latest step's loss.", ("role",), losses)
        spikes = {(role,): len(steps) for role, steps in training.spikes.items()}
        yield self._many("loss_spikes_total", "Losses far above their recent median, or not finite.", ("role",), spikes)
        if training.wcnts is not None and training.last_step:
            latest = training.last_step.noise_to_signal or 0
            yield self._one("noise_to_signal_ratio", "The latest step's gradient noise-to-signal.", latest)
            yield self._one("worst_noise_to_signal_ratio", "The run's worst noise-to-signal (WCNTS).", training.wcnts)
        if training.last_drift:
            yield self._one(
                "drift", "The latest distance between the sides' parameters.", training.last_drift.drift or 0
            )

    def _comparisons(self, state: RunState) -> Iterator[Metric]:
        labels = "rank", "phase", "kind"
        zeros = dict.fromkeys(product(range(state.num_ranks), Phase, _KINDS), Total())
        mismatched = zeros | state.findings.mismatched.by(_group)
        for outcome, totals in (("compared", zeros | state.findings.compared.by(_group)), ("mismatched", mismatched)):
            for unit in ("tensors", "elements"):
                counts = {group: getattr(total, unit) for group, total in totals.items()}
                yield self._many(f"{unit}_{outcome}_total", f"{unit.title()} {outcome}.", labels, counts)
        severities = {group: total.severity or 0 for group, total in mismatched.items()}
        yield self._many("mismatch_severity", "The worst mean relative error of a tensor so far.", labels, severities)

    def _origins(self, state: RunState) -> Iterator[Metric]:
        rows = ["other", *range(MAX_LAYERS)]
        layers = Counter(dict.fromkeys(product(range(state.num_ranks), rows[: state.handshake.num_layers + 1]), 0))
        for (rank, _), counts in state.series.heat.items():
            layers.update({(rank, rows[row]): count for row, count in enumerate(counts.sum(1).tolist()) if count})
        text = "Mismatches that began in a layer: all of them in lock-step, else each step's first."
        yield self._many("layer_mismatches_total", text, ("rank", "layer"), layers)
        flips = Counter(dict.fromkeys(product(range(32), _DIRECTIONS.values()), 0))
        for (_, bit, _, direction), count in state.findings.bit_errors.flips.items():
            flips[bit, _DIRECTIONS[direction]] += count
        yield self._many("bit_flips_total", "Flips in the mismatches that were stored.", ("bit", "direction"), flips)

    def _one(self, name: str, help_text: str, value: float) -> Metric:
        return self._many(name, help_text, (), {(): value})

    def _many(self, name: str, help_text: str, labels: tuple[str, ...], samples: Mapping[Any, float]) -> Metric:
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = kind(f"pairing_{name}", help_text, labels=("pair", *labels))
        for values, value in samples.items():
            family.add_metric((self._pair, *("" if each is None else str(each) for each in values)), value)
        return family
