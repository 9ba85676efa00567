"""The training run of a campaign's trials. It can go back to a step, and be compared with its fault-free self."""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from pairing.builtin.shadow import guarded_stepper
from pairing.builtin.trainer import Trainer
from pairing.compare.alignment import align
from pairing.compare.mismatch import Mismatch
from pairing.guards.alarms import Alarm
from pairing.guards.stepper import first_among
from pairing.probe.keys import Phase, Probe, ProbeKey
from pairing.probe.loop import train
from pairing.probe.prober import Prober
from pairing.probe.tap import Chain, Tap
from pairing.probe.tensors import as_integers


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
        self.trainer, self._guarded = trainer, guarded_stepper(guards, trainer) if guards else None

    def run(
        self, steps: range, hardware: Tap, *, lockstep: bool = False, truth: GroundTruth | None = None
    ) -> TrialSteps:
        taken = TrialSteps(truth)
        prober = Prober(taken.probes.extend, immediate=frozenset(Phase)) if lockstep and not self._guarded else None
        for _, loss in train(self.trainer, steps, Chain(hardware, *filter(None, (truth, prober))), self._guarded):
            taken.alarms += self._guarded.alarms if self._guarded else []
            taken.losses.append(self.trainer.world.sum(loss).item())
        return taken

    def masters(self) -> list[Tensor]:
        return list(self.trainer.optimizer.masters.values())

    def fork(self) -> Callable[[], None]:
        """Returns a way back to this very step, the guards' memory included."""
        state, guarded = self.trainer.snapshot(), copy.deepcopy(self._guarded)

        def go_back() -> None:
            self.trainer.restore(state)
            self._guarded = copy.deepcopy(guarded)

        return go_back

    def distance_from(self, masters: list[Tensor]) -> dict[str, Any]:
        pairs = list(zip(masters, self.masters(), strict=True))
        my_square = sum((one.double() - other).square().sum().item() for one, other in pairs)
        mine = [my_square, any(not one.equal(other) for one, other in pairs)]
        square, changed = self.trainer.world.sum(masters[0].new_tensor(mine, dtype=torch.float64)).tolist()
        return {"changed": bool(changed), "drift": math.sqrt(square)}

    def findings(self, clean: TrialSteps, faulty: TrialSteps) -> dict[str, Any]:
        def first_of_all_ranks(mine: Iterator[Mismatch]) -> list[object] | None:
            first = first_among(self.trainer.world, self.trainer.device, list(islice(mine, 1)))
            return [first.mismatch.step, first.mismatch.phase, first.mismatch.site] if first else None

        pairs, changed = list(align(clean.probes, faulty.probes)), faulty.truth and faulty.truth.first_changed
        return {
            "clean_losses": clean.losses,
            "losses": faulty.losses,
            "alarms": [alarm.model_dump() for alarm in faulty.alarms],
            "first_probe": first_of_all_ranks(pair.mismatch() for pair in pairs if pair.differs),
            "first_changed": first_of_all_ranks(pair.mismatch() for pair in pairs if pair.probe.key == changed),
        }
