"""Takes guarded steps. An alarm leads to a replay, and only a replay that differs accuses anyone."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pairing.guards.abft import Abft
from pairing.guards.gradient_scaling import GradientScaling
from pairing.guards.guard import Guard, Trainable
from pairing.guards.loss_spike import LossSpike
from pairing.guards.qk_recompute import QkRecompute
from pairing.guards.residual_gain import ResidualGain
from pairing.guards.shadow_replica import ShadowReplica
from pairing.guards.update_monitor import UpdateMonitor
from pairing.probe.keys import Probe, ProbeKey
from pairing.probe.prober import Prober
from pairing.probe.tap import Chain, Tap, Tensors
from pairing.store.events import Alarm
from pairing.workload.trainer import Gradients

GUARDS: dict[str, type[Guard]] = {
    guard.name: guard
    for guard in (QkRecompute, ResidualGain, GradientScaling, UpdateMonitor, LossSpike, ShadowReplica, Abft)
}
MAX_ATTEMPTS = 4


class _Fingerprint(Tap):
    """What an attempt computed, to hold the next against."""

    def __init__(self) -> None:
        self.prober = Prober()

    def __call__(self, key: ProbeKey, tensor: Tensor) -> Tensor:
        self.prober.take(key, tensor)
        return tensor

    def together(self, tensors: Tensors) -> Tensors:
        tensors = super().together(tensors)
        self.prober.launch()  # Gradients and state are about to be written to.
        return tensors


@dataclass
class _Attempt:
    probes: list[Probe]
    raised: list[Guard]
    gradients: Gradients


@dataclass
class Taken:
    loss: float
    """This rank's share."""
    alarms: list[Alarm] = field(default_factory=list)
    skipped: bool = False


class GuardedSteps:
    """Every rank of a run takes the same path through this, since each decision is made on gathered values."""

    def __init__(self, names: Sequence[str]) -> None:
        self._guards = [GUARDS[name]() for name in dict.fromkeys(names)]
        self._looks_back = any(guard.looks_back for guard in self._guards)
        self._before: dict[int, Any] = {}
        """The state before this step and, unless it was skipped, before the last."""
        self._last_probes: list[Probe] = []

    def take(self, trainable: Trainable, step: int, hardware: Tap) -> Taken:
        if self._looks_back:
            self._before = {key: state for key, state in self._before.items() if key == step - 1}
            self._before[step] = trainable.snapshot()
        latest = self._attempt(trainable, step, hardware)
        latest, alarms = self._settle(trainable, step, hardware, latest) if latest.raised else (latest, [])
        skipped = any(alarm.outcome == "skipped" for alarm in alarms)
        if skipped:
            trainable.restore(self._before.pop(step))
        elif not self._looks_back and not trainable.mesh.is_spare:
            trainable.apply(step, latest.gradients, hardware)
        for guard in self._active(trainable):
            guard.accept()
        self._last_probes = latest.probes
        return Taken(0.0 if trainable.mesh.is_spare else latest.gradients.loss.item(), alarms, skipped)

    def _active(self, trainable: Trainable) -> list[Guard]:
        """The spare's own history would be of other batches each step, so it runs no guard that keeps one."""
        return [
            guard
            for guard in self._guards
            if not trainable.mesh.is_spare or isinstance(guard, ShadowReplica | GradientScaling)
        ]

    def _attempt(self, trainable: Trainable, step: int, hardware: Tap) -> _Attempt:
        guards, fingerprint = self._active(trainable), _Fingerprint()
        for guard in guards:
            guard.begin(trainable, step)
        gradients = trainable.compute(step, Chain(hardware, *guards, fingerprint))
        raised = {guard for guard in guards if guard.after_compute(trainable, step, gradients)}
        if self._looks_back and not trainable.mesh.is_spare:  # There is a snapshot to undo this with.
            trainable.apply(step, gradients, Chain(hardware, fingerprint))
            raised |= {guard for guard in guards if guard.after_apply(trainable, step)}
        anywhere = _gather(trainable, gradients, [guard in raised for guard in self._guards]).any(0).tolist()
        raised_anywhere = [guard for guard, flag in zip(self._guards, anywhere, strict=True) if flag]
        return _Attempt(fingerprint.prober.read(), raised_anywhere, gradients)

    def _settle(self, trainable: Trainable, step: int, hardware: Tap, first: _Attempt) -> tuple[_Attempt, list[Alarm]]:
        """Replays until some result has occurred twice. That one is kept, and the first attempt held against it."""
        goes_back = step - 1 in self._before
        seen = [(self._last_probes if goes_back else []) + first.probes]
        is_settled = False
        while not is_settled and len(seen) < MAX_ATTEMPTS:
            earlier: list[Probe] = []
            if goes_back:
                trainable.restore(self._before[step - 1])
                earlier = self._attempt(trainable, step - 1, hardware).probes
                self._before[step] = trainable.snapshot()
            elif self._looks_back:
                trainable.restore(self._before[step])
            latest = self._attempt(trainable, step, hardware)
            equal = _gather(trainable, latest.gradients, [probes == earlier + latest.probes for probes in seen]).all(0)
            seen.append(earlier + latest.probes)
            is_settled = bool(equal.any())

        place = _origin(trainable, latest.gradients, seen[0], seen[-1])
        alarms = []
        for guard in first.raised:
            # An alarm that goes away though the results agree came from a fault in the guard's own arithmetic.
            is_corruption = bool(place) or guard not in latest.raised
            if_repeated = "unresolved" if guard.is_proof else "skipped" if guard.skips else "repeated"
            outcome = "unresolved" if not is_settled else "corruption" if is_corruption else if_repeated
            alarms.append(
                Alarm.model_validate(
                    {"step": step, "guard": guard.name, "outcome": outcome} | (place if is_settled else {})
                )
            )
        return latest, alarms


def _gather(trainable: Trainable, gradients: Gradients, values: Sequence[int]) -> Tensor:
    """[ranks, values]"""
    return trainable.mesh.all_ranks.all_gather(
        torch.tensor([values], dtype=torch.int32, device=gradients.loss.device)
    ).cpu()


def _origin(trainable: Trainable, gradients: Gradients, wrong: list[Probe], right: list[Probe]) -> dict[str, object]:
    """Where the first attempt first differs from the one that is kept. Ranks that differ together are not blamed."""
    never = 2**31 - 1
    first = next((one for one, other in zip(wrong, right, strict=True) if one != other), None)
    mine = (first.key.step, first.ordinal) if first else (never, never)
    positions = [(step, ordinal) for step, ordinal in _gather(trainable, gradients, mine).tolist()]
    if (earliest := min(positions)) == (never, never):
        return {}
    key = next((probe.key for probe in right if (probe.key.step, probe.ordinal) == earliest), None)
    rank = positions.index(earliest) if positions.count(earliest) == 1 else None
    return {"fault_step": earliest[0], "rank": rank, "phase": key and key.phase, "site": key and key.site}
