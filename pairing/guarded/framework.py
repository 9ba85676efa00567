"""What the callbacks share. The framework computes each step's first attempt, and makes the update."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from pairing.guarded.guarded_job import GuardedJob
from pairing.guarded.options import Folder, GuardOptions, Names
from pairing.guarded.parallelism import group_of
from pairing.guarded.user_loop import UserLoop
from pairing.guards.alarms import Alarm


class FrameworkGuards:
    def __init__(
        self, guards: Names = None, *, out: Folder = None, blocks: Names = None, queries_and_keys: Names = None
    ) -> None:
        self._options = GuardOptions.of(guards, blocks, queries_and_keys, 0, out)
        if theirs := {"update-monitor", "gradient-scaling"}.intersection(self._options.guards):
            raise ValueError(f"{theirs.pop()} needs the update, which the framework makes; leave it out")
        self._job: GuardedJob | None = None
        self._state: dict[str, Any] = {}

    @property
    def alarms(self) -> list[Alarm]:
        return self._job.alarms if self._job else []

    @property
    def folder(self) -> Path | None:
        """The run folder, once training has begun."""
        return self._job.folder if self._job else None

    def state_dict(self) -> dict[str, Any]:
        return self._job.state_dict() if self._job else self._state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._state = state_dict

    def _start(self, model: nn.Module, optimizer: Optimizer, scaler: GradScaler | None, steps_done: int) -> GuardedJob:
        options = self._options.fitted_to(model, optimizer, has_scaler=bool(scaler))
        self._job = GuardedJob(UserLoop(model, optimizer, scaler, group_of(None), options), options)
        if state := self._state:
            self._job.load_state_dict(state)
        self._job.steps_done, self._state = steps_done, {}
        return self._job

    def _end_step(self) -> float:
        """With no gradients an optimizer changes nothing. A GradScaler insists on one, and skips if it overflows."""
        assert self._job
        (loss, is_skipped), loop = self._job.end_step(), self._job.loop
        if is_skipped and loop.scaler:
            weight = next(x for group in loop.optimizer.param_groups for x in group["params"] if x.requires_grad)
            weight.grad = torch.full_like(weight, math.inf)
        return loss
