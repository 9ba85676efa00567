"""Watches each block's gain, log RMS(output) − log RMS(input), against its history and the other replicas'."""

from collections import deque

import torch
from torch import Tensor

from pairing.guards.guard import Guard
from pairing.probe.keys import Phase, ProbeKey, kind_of
from pairing.workload.loop import Trainable
from pairing.workload.trainer import Gradients

_HISTORY, _SHORTEST_HISTORY = 64, 16
_OVER_CLEAN, _OVER_RUNNER_UP = 2.5, 1.5


class ResidualGain(Guard):
    name = "residual-gain"

    def __init__(self) -> None:
        self._history: deque[Tensor] = deque(maxlen=_HISTORY)
        self._clean_scores: deque[float] = deque(maxlen=_HISTORY)

    def begin(self, trainer: Trainable, step: int) -> None:
        self._gains: list[Tensor] = []
        self._score: float | None = None

    def __call__(self, key: ProbeKey, tensor: Tensor) -> Tensor:
        if key.phase is Phase.FORWARD and (kind := kind_of(key.site)) in ("embed", "block"):
            size = (torch.linalg.vector_norm(tensor, dtype=torch.float32) / tensor.numel() ** 0.5 + 1e-30).log()
            if kind == "block":
                self._gains.append(size - self._previous)
            self._previous: Tensor = size
        return tensor

    def after_compute(self, trainer: Trainable, step: int, gradients: Gradients) -> bool:
        dp, gains = trainer.mesh.dp, torch.stack(self._gains)
        gathered = dp.all_gather(gains[None]).cpu()
        self._excess = gathered.clone()
        if dp.size >= 3:  # Two replicas are each as far from the other.
            for rank in range(dp.size):
                self._excess[rank] -= gathered[torch.arange(dp.size) != rank].quantile(0.5, dim=0)
        if not self._excess.isfinite().all():
            return True
        if len(self._history) < _SHORTEST_HISTORY // 2:
            return False
        history = torch.stack(list(self._history))
        centre = history.median(0).values
        spread = (1.4826 * (history - centre).abs().median(0).values).clamp(min=1e-6)
        *others, top = sorted(((self._excess - centre).abs() / spread).amax(1).tolist())
        self._score = top
        has_baseline = len(self._history) >= _SHORTEST_HISTORY and bool(self._clean_scores)
        return (
            has_baseline and top > _OVER_CLEAN * max(self._clean_scores) and top > _OVER_RUNNER_UP * max([0, *others])
        )

    def accept(self) -> None:
        if self._excess.isfinite().all():
            self._history.append(self._excess)
        if self._score is not None:
            self._clean_scores.append(self._score)
