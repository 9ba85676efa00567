"""Takes guarded steps. An alarm leads to a replay, and only a replay that differs accuses anyone."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch

from pairing.compare.mismatch import Divergence, Mismatch, first_divergence
from pairing.compare.replay import Attempt, Replay
from pairing.guards.alarms import Alarm
from pairing.guards.anomalies import GradientScaling, LossSpike, ResidualGain, UpdateMonitor
from pairing.guards.guard import Guard, Guardable
from pairing.guards.redundancy import Abft, QkRecompute
from pairing.probe.collectives import Group
from pairing.probe.keys import Phase, Probe, ProbeKey
from pairing.probe.loop import Gradients, Stepper
from pairing.probe.prober import Prober
from pairing.probe.tap import Chain, Tap

GUARDS: dict[str, type[Guard]] = {
    guard.name: guard for guard in (QkRecompute, ResidualGain, GradientScaling, UpdateMonitor, LossSpike, Abft)
}
MAX_ATTEMPTS = 4


@dataclass
class _Attempt:
    probes: list[Probe]
    raised: list[Guard]
    gradients: Gradients


class GuardedStepper(Stepper[Any]):
    """Every rank of a run takes the same path through this, since each decision is made on gathered values."""

    def __init__(self, guards: Sequence[Guard], running: Sequence[Guard] | None = None) -> None:
        """With `running`, this rank runs only those of the `guards`, and the other ranks run the rest."""
        self.alarms: list[Alarm] = []
        """Those of the latest step."""
        self._guards, self._running = guards, guards if running is None else running
        self._looks_back = any(guard.looks_back for guard in self._guards)
        self._before: dict[int, Any] = {}
        """The state before this step and, unless it was skipped, before the last."""
        self._last_probes: list[Probe] = []

    def compute(self, trainer: Guardable, step: int, tap: Tap) -> Gradients:
        if self._looks_back:
            self._before = {key: state for key, state in self._before.items() if key == step - 1}
            self._before[step] = trainer.snapshot()
        latest = self._attempt(trainer, step, tap)
        latest, self.alarms = self._replay(trainer, step, tap, latest) if latest.raised else (latest, [])
        self._last_probes = latest.probes
        return latest.gradients

    def apply(self, trainer: Guardable, step: int, gradients: Gradients, tap: Tap) -> None:
        if any(alarm.outcome == "skipped" for alarm in self.alarms):
            trainer.restore(self._before.pop(step))
        elif not self._looks_back:
            trainer.apply(step, gradients, tap)
        for guard in self._running:
            guard.accept()

    def _attempt(self, trainer: Guardable, step: int, tap: Tap) -> _Attempt:
        probes: list[Probe] = []
        guards, prober = self._running, Prober(probes.append)
        for guard in guards:
            guard.begin(trainer, step)
        gradients = trainer.compute(step, Chain(tap, *guards, prober))
        raised = {guard for guard in guards if guard.after_compute(trainer, step, gradients)}
        if self._looks_back:  # There is a snapshot to undo this with.
            trainer.apply(step, gradients, Chain(tap, prober))
            raised |= {guard for guard in guards if guard.after_apply(trainer, step)}
        prober.resolve(step)
        flags = trainer.group.gather_integers([guard in raised for guard in self._guards], gradients.loss.device)
        return _Attempt(probes, list(compress(self._guards, flags.any(0).tolist())), gradients)

    def _replay(self, trainer: Guardable, step: int, tap: Tap, first: _Attempt) -> tuple[_Attempt, list[Alarm]]:
        """Replays until some result has occurred twice. That one is kept, and the first attempt compared with it."""
        ranks, device = trainer.group, first.gradients.loss.device
        goes_back, latest, is_resolved = step - 1 in self._before, first, False

        def compute_again() -> Attempt:
            nonlocal latest
            earlier: list[Probe] = []
            if goes_back:
                trainer.restore(self._before[step - 1])
                earlier = self._attempt(trainer, step - 1, tap).probes
                self._before[step] = trainer.snapshot()
            elif self._looks_back:
                trainer.restore(self._before[step])
            latest = self._attempt(trainer, step, tap)
            return {ranks.rank: earlier + latest.probes}

        def has_occurred_twice(replay: Replay) -> bool:
            nonlocal is_resolved
            *earlier, last = replay.checksums
            is_resolved = bool(ranks.gather_integers([each == last for each in earlier], device).all(0).any())
            return is_resolved

        probes = self._last_probes + first.probes if goes_back else first.probes
        replay = Replay({ranks.rank: probes}).run(compute_again, MAX_ATTEMPTS - 1, until=has_occurred_twice)
        found = first_among(ranks, device, replay.differences[-1], probes) if is_resolved else None
        place: dict[str, Any] = {}
        if found:
            place = {"fault_step": found.mismatch.step, "rank": found.rank}
            place |= found.mismatch.model_dump(include={"phase", "site"})
        alarms = []
        for guard in first.raised:
            # An alarm that goes away though the results agree came from a fault in the guard's own arithmetic.
            is_corruption = bool(found) or guard not in latest.raised
            if_repeated = "unresolved" if guard.is_proof else "skipped" if guard.skips else "repeated"
            outcome = "unresolved" if not is_resolved else "corruption" if is_corruption else if_repeated
            alarms.append(Alarm(step=step, guard=guard.name, outcome=outcome, **place))
        return latest, alarms


def first_among(ranks: Group, device: torch.device, mine: list[Mismatch], probes: list[Probe]) -> Divergence | None:
    """The first divergence of a whole group. Its ranks take the same probes, so they exchange only positions."""
    keys = {(probe.key.step, probe.ordinal): probe.key for probe in probes}
    positions = ranks.gather_integers(mine[0].position if mine else (-1, -1), device).tolist()
    found = []
    for rank, (step, ordinal) in enumerate(positions):
        key = keys.get((step, ordinal), ProbeKey(step, 0, Phase.UPDATE, "", 0, rank))  # A spare takes no update.
        found += [Mismatch(**key._replace(rank=rank)._asdict(), ordinal=ordinal)] if step >= 0 else []
    return first_divergence(found)
