"""The guards that watch for values out of the ordinary."""

import math
from collections import deque

import torch
from torch import Tensor

from pairing.guards.guard import Guard, Guardable
from pairing.probe.keys import Phase, ProbeKey, kind_of
from pairing.probe.loop import Gradients
from pairing.store.training import HISTORY, is_spike


class LossSpike(Guard):
    """Rolls back when the loss spikes, and skips the batch if it spikes again."""

    name = "loss-spike"
    looks_back = skips = True

    def __init__(self) -> None:
        self._losses: list[float] = []

    def after_compute(self, trainer: Guardable, step: int, gradients: Gradients) -> bool:
        self._loss = trainer.world.sum(gradients.loss).item()
        return is_spike(self._loss, self._losses)

    def accept(self) -> None:
        # A skipped batch counts too, or a lasting rise would have every later batch skipped.
        if math.isfinite(self._loss):
            self._losses = [*self._losses, self._loss][-HISTORY:]


_WARM_UP_STEPS = 10
_SENSITIVITY = 0.05


class UpdateMonitor(Guard):
    """Watches the size of Adam's update, R, and the gradient norm, G, for a jump in both at once."""

    name = "update-monitor"
    looks_back = True

    def __init__(self) -> None:
        self._before: tuple[float, float] | None = None
        self._warm_up: list[float] = []

    def after_compute(self, trainer: Guardable, step: int, gradients: Gradients) -> bool:
        self._norm = trainer.world.sum(gradients.square).sqrt().item()
        return not math.isfinite(self._norm)

    def after_apply(self, trainer: Guardable, step: int) -> bool:
        updates = [first / (second.sqrt() + 1e-8) for first, second in trainer.moments()]
        mine = [torch.stack([each.float().square().sum(), each.new_full((), each.numel()).float()]) for each in updates]
        squares, sizes = trainer.world.sum(torch.stack(mine)).unbind(1)
        self._size = trainer.learning_rate(step) * (squares / sizes).max().sqrt().item()
        if not math.isfinite(self._size):
            return True
        if self._before is None or len(self._warm_up) < _WARM_UP_STEPS - 2:
            return False
        jump, rise = abs(self._size - self._before[0]), self._norm - self._before[1]
        return rise > 0 and jump > sum(self._warm_up) / len(self._warm_up) / (_SENSITIVITY * math.sqrt(rise))

    def accept(self) -> None:
        if math.isfinite(self._size + self._norm):
            if self._before and len(self._warm_up) < _WARM_UP_STEPS - 2:
                self._warm_up.append(abs(self._size - self._before[0]))
            self._before = self._size, self._norm


_HISTORY, _SHORTEST_HISTORY = 64, 16
_OVER_CLEAN, _OVER_RUNNER_UP = 2.5, 1.5


class ResidualGain(Guard):
    """Watches each block's gain, log RMS(output) − log RMS(input), against its history and the other replicas'."""

    name = "residual-gain"

    def __init__(self) -> None:
        self._history: deque[Tensor] = deque(maxlen=_HISTORY)
        self._clean_scores: deque[float] = deque(maxlen=_HISTORY)

    def begin(self, trainer: Guardable, step: int) -> None:
        self._gains: list[Tensor] = []
        self._score: float | None = None

    def __call__(self, key: ProbeKey, tensor: Tensor) -> Tensor:
        if key.phase is Phase.FORWARD and (kind := kind_of(key.site)) in ("embed", "block"):
            size = (torch.linalg.vector_norm(tensor, dtype=torch.float32) / tensor.numel() ** 0.5 + 1e-30).log()
            if kind == "block":
                self._gains.append(size - self._previous)
            self._previous: Tensor = size
        return tensor

    def after_compute(self, trainer: Guardable, step: int, gradients: Gradients) -> bool:
        gathered = trainer.replicas.all_gather(torch.stack(self._gains)[None]).cpu()
        self._excess = gathered.clone()
        if (size := len(gathered)) >= 3:  # Two replicas are each as far from the other.
            for rank in range(size):
                self._excess[rank] -= gathered[torch.arange(size) != rank].quantile(0.5, dim=0)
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


_STEPS_BETWEEN_CHOICES = 100
_LARGEST_POWER = 40
# Scaled gradients stay below 2⁶⁰, so that neither a spike nor a square overflows.
_LARGEST_EXPONENT = 127 + 60
_SAMPLE = 1 << 16


def best_power(gradients: list[Tensor]) -> int:
    """The k that minimises Σ_j P(exponent bit j of g · 2^k is 0) · (2^(2^j) − 1)²."""
    sample = torch.cat([each.reshape(-1)[:: each.numel() // _SAMPLE + 1].float().cpu() for each in gradients])
    counts = ((sample.view(torch.int32) >> 23) & 0xFF).bincount(minlength=256).tolist()
    present = {exponent: count for exponent, count in enumerate(counts) if count and 0 < exponent < 255}
    harm = [sum((2**2**bit - 1) ** 2 for bit in range(8) if not exponent >> bit & 1) for exponent in range(256)]
    powers = range(max(min(_LARGEST_POWER, _LARGEST_EXPONENT - max(present, default=0)), 0) + 1)
    return min(powers, key=lambda power: sum(count * harm[exponent + power] for exponent, count in present.items()))


class GradientScaling(Guard):
    """Scales the loss by a power of two, chosen so that a flipped exponent bit tends to shrink a gradient.

    The scale is divided out before clipping, which is exact unless a value was subnormal. It leaves less room above,
    so a forward fault that clipping would have absorbed can overflow. An overflow therefore raises the alarm.
    """

    name = "gradient-scaling"

    def __init__(self) -> None:
        self._powers = {0: 0}
        """By the step after which each holds, so that a replay scales as the first attempt did."""
        self._proposal: dict[int, int] = {}

    def begin(self, trainer: Guardable, step: int) -> None:
        trainer.loss_scale = 2.0 ** self._powers[max(since for since in self._powers if since < step)]

    def after_compute(self, trainer: Guardable, step: int, gradients: Gradients) -> bool:
        self._proposal = {}
        if step % _STEPS_BETWEEN_CHOICES == 1:
            power = best_power(list(gradients.shards.values())) if gradients.shards else _LARGEST_POWER
            self._proposal = {step: int(trainer.group.gather_integers([power], gradients.square.device).min())}
        return not gradients.square.isfinite()

    def accept(self) -> None:
        self._powers = dict(list((self._powers | self._proposal).items())[-2:])
