"""The guards that need no knowledge of the model, around a user's own training step."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pairing.guards.alarms import Alarm
from pairing.guards.stepper import GUARDS, GuardedStepper
from pairing.hardware.gpus import gpu_module
from pairing.probe.collectives import ALONE
from pairing.probe.keys import Phase, ProbeKey
from pairing.probe.loop import Gradients, sum_of_squares, train
from pairing.probe.tap import Tap

_ANY_MODEL = ("loss-spike", "update-monitor", "gradient-scaling")


class Guarded:
    """Takes a model's optimizer steps under guard, in one process.

    The step must be deterministic, and nothing but a schedule may change the model or the optimizer between steps.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        guards: Sequence[str] = _ANY_MODEL,
        clip: float | None = None,
    ) -> None:
        if unknown := set(guards) - set(_ANY_MODEL):
            raise ValueError(f"{unknown.pop()!r} is no guard for your own loop; use {', '.join(_ANY_MODEL)}")
        if "update-monitor" in guards and not isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW):
            raise ValueError("update-monitor reads Adam's moments; use Adam or AdamW, or leave that guard out")
        if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            raise ValueError("Guarded is for one process: several ranks would not replay together")
        self.alarms: list[Alarm] = []
        self._loop, self._step = _Loop(model, optimizer, clip), 0
        self._stepper = GuardedStepper([GUARDS[name]() for name in dict.fromkeys(guards)])

    def step(self, loss_of: Callable[..., Tensor], *batch: Any) -> float:
        """Computes `loss_of(*batch)`, its gradients and the update, and returns the loss.

        A replay calls it again, and the one of the step before, so pass the batch here and do not close over it.
        """
        self._step += 1
        self._loop.remember(self._step, lambda: loss_of(*batch))
        ((_, loss),) = train(self._loop, [self._step], Tap(), self._stepper)
        self.alarms += self._stepper.alarms
        return loss.item()


def _has_float16(loss: Tensor) -> bool:
    """Whether any gradient on the way back from the loss will be in float16."""
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return any(metadata.dtype is torch.float16 for node in seen for metadata in node._input_metadata)


class _Loop:
    group = world = replicas = ALONE
    loss_scale = 1.0

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer, clip: float | None) -> None:
        self._model, self._optimizer, self._clip = model, optimizer, clip
        self._buffers: dict[str, Tensor] | None = None
        self._steps: dict[int, tuple[Callable[[], Tensor], list[dict[str, Any]], tuple[Tensor, list[Tensor]]]] = {}

    def remember(self, step: int, loss_of: Callable[[], Tensor]) -> None:
        """With all else that a replay must find as it was: the settings, and the generators behind dropout."""
        generators = torch.get_rng_state(), gpu_module().get_rng_state_all() if gpu_module().is_initialized() else []
        self._steps.pop(step - 2, None)
        settings = [
            {key: value for key, value in group.items() if key != "params"} for group in self._optimizer.param_groups
        ]
        self._steps[step] = loss_of, copy.deepcopy(settings), generators

    def compute(self, step: int, tap: Tap) -> Gradients:
        loss_of, _, (cpu, gpus) = self._steps[step]
        torch.set_rng_state(cpu)
        gpu_module().set_rng_state_all(gpus)
        if self._buffers is None:
            self._buffers = {name: each.clone() for name, each in self._model.named_buffers()}
        else:  # A second attempt with no update between, and so no snapshot. BatchNorm must not count it twice.
            for name, saved in self._buffers.items():
                self._model.get_buffer(name).data = saved.clone()
        self._model.zero_grad()
        loss = loss_of()
        if self.loss_scale != 1 and _has_float16(loss):
            raise ValueError("gradient-scaling would overflow float16; use bfloat16, or leave that guard out")
        (loss * self.loss_scale).backward()
        parameters = self._model.named_parameters()
        gradients = {name: each.grad.div_(self.loss_scale) for name, each in parameters if each.grad is not None}
        self._probe(tap, step, Phase.FORWARD, {"loss": loss.detach()})
        self._probe(tap, step, Phase.REDUCED, gradients)
        return Gradients(gradients, loss.detach(), sum_of_squares(list(gradients.values())))

    def apply(self, step: int, gradients: Gradients, tap: Tap) -> None:
        for group, settings in zip(self._optimizer.param_groups, self._steps[step][1], strict=True):
            group.update(copy.deepcopy(settings))
        if self._clip:
            nn.utils.clip_grad_norm_(self._model.parameters(), self._clip)
        self._optimizer.step()
        self._buffers = None
        self._probe(tap, step, Phase.UPDATE, {name: each.detach() for name, each in self._model.named_parameters()})

    def _probe(self, tap: Tap, step: int, phase: Phase, tensors: dict[str, Tensor]) -> None:
        tap.together({ProbeKey(step, 0, phase, site, 0, self.group.rank): each for site, each in tensors.items()})

    def learning_rate(self, step: int) -> float:
        return max(float(settings["lr"]) for settings in self._steps[step][1])

    def moments(self) -> list[tuple[Tensor, Tensor]]:
        return [(state["exp_avg"], state["exp_avg_sq"]) for state in self._optimizer.state.values() if state]

    def snapshot(self) -> Any:
        return copy.deepcopy((self._model.state_dict(), self._optimizer.state_dict()["state"]))

    def restore(self, snapshot: Any) -> None:
        model, state = copy.deepcopy(snapshot)
        self._model.load_state_dict(model)
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": state})
