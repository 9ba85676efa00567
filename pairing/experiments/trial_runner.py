"""One arm of a campaign: a training run that can go back to a status, and be held against itself."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pairing.config.options import Mode
from pairing.guards.steps import GuardedSteps
from pairing.probe.keys import Probe, ProbeKey
from pairing.probe.tap import Chain, Tap
from pairing.probe.tensors import as_integers
from pairing.store.events import Alarm
from pairing.worker.policies import Policy
from pairing.workload.trainer import Trainer

_NEVER = 2**31 - 1, 0


class GroundTruth(Tap):
    """Finds the first probe of one step whose bits differ from the fault-free run's, with no digest."""

    def __init__(self, step: int, fault_free: "GroundTruth | None" = None) -> None:
        self._step, self._fault_free = step, fault_free
        self._bits: dict[ProbeKey, Tensor] = {}
        self.first_changed: ProbeKey | None = None

    def __call__(self, key: ProbeKey, tensor: Tensor) -> Tensor:
        if key.step == self._step and not self.first_changed:
            bits = as_integers(tensor).cpu()
            if not self._fault_free:
                self._bits[key] = bits.clone()
            elif not bits.equal(self._fault_free._bits[key]):
                self.first_changed = key
        return tensor


@dataclass
class TrialSteps:
    """Some steps of one arm."""

    truth: GroundTruth | None
    losses: list[float] = field(default_factory=list)
    alarms: list[Alarm] = field(default_factory=list)
    probes: list[Probe] = field(default_factory=list)


class TrialRunner:
    def __init__(self, trainer: Trainer, guards: list[str]) -> None:
        self.trainer, self._guarded = trainer, GuardedSteps(guards) if guards else None

    def run(
        self, steps: range, hardware: Tap, *, lockstep: bool = False, truth: GroundTruth | None = None
    ) -> TrialSteps:
        trainer, taken = self.trainer, TrialSteps(truth)
        hardware = Chain(hardware, truth) if truth else hardware
        for step in steps:
            if self._guarded:
                one = self._guarded.take(trainer, step, hardware)
                loss = one.loss
                taken.alarms += one.alarms
            else:
                policy = Policy(Mode.LOCKSTEP)
                tap = Chain(hardware, policy) if lockstep else hardware
                trainer.apply(step, gradients := trainer.compute(step, tap), tap)
                loss = gradients.loss.item()
                taken.probes += policy.probes
            taken.losses.append(trainer.mesh.world.sum(torch.tensor(loss, device=trainer.device)).item())
        return taken

    def masters(self) -> list[Tensor]:
        return list(self.trainer.optimizer.masters.values())

    def fork(self) -> Callable[[], None]:
        """Returns a way back to this very status, the guards' memory included."""
        state, guarded = self.trainer.snapshot(), copy.deepcopy(self._guarded)

        def go_back() -> None:
            self.trainer.restore(state)
            self._guarded = copy.deepcopy(guarded)

        return go_back

    def distance_from(self, masters: list[Tensor]) -> dict[str, Any]:
        pairs = list(zip(masters, self.masters(), strict=True))
        mine = [
            sum((one.double() - other).square().sum().item() for one, other in pairs),
            any(not one.equal(other) for one, other in pairs),
        ]
        square, changed = self.trainer.mesh.world.sum(masters[0].new_tensor(mine, dtype=torch.float64)).tolist()
        return {"changed": bool(changed), "drift": math.sqrt(square)}

    def findings(self, clean: TrialSteps, faulty: TrialSteps) -> dict[str, Any]:
        differing = (seen.key for right, seen in zip(clean.probes, faulty.probes, strict=True) if right != seen)
        return {
            "clean_losses": clean.losses,
            "losses": faulty.losses,
            "alarms": [alarm.model_dump() for alarm in faulty.alarms],
            "first_probe": self._earliest(next(differing, None), clean.probes),
            "first_changed": self._earliest(faulty.truth.first_changed if faulty.truth else None, clean.probes),
        }

    def _earliest(self, mine: ProbeKey | None, probes: list[Probe]) -> list[object] | None:
        """The step, phase and site of whichever rank's key comes first among the probes."""
        places = {(probe.key.step, probe.ordinal): probe.key for probe in probes}
        place = next((place for place, key in places.items() if key == mine), _NEVER)
        everyones = self.trainer.mesh.world.all_gather(torch.tensor([place], device=self.trainer.device))
        key = places.get(min((step, ordinal) for step, ordinal in everyones.tolist()))
        return [key.step, key.phase, key.site] if key else None
