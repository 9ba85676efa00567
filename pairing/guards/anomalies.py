"""The guards that watch for values out of the ordinary."""

import math
from collections import defaultdict
from statistics import median

import torch
from torch import Tensor

from pairing.guards.guard import LONGEST_LOOK_BACK, Guard, Guardable
from pairing.probe.keys import ProbeKey
from pairing.probe.loop import Gradients, Totals
from pairing.store.training import HISTORY, is_spike

_SAMPLE = 1 << 16


class LossSpike(Guard):
    """Rolls back when the loss spikes, and skips the batch if it spikes again."""

    name, remembers = "loss-spike", ("_losses",)
    looks_back = skips = True

    def __init__(self) -> None:
        self._losses: list[float] = []

    def after_compute(self, trainer: Guardable, step: int, gradients: Gradients, totals: Totals) -> bool:
        self._loss = totals.loss
        return is_spike(self._loss, self._losses)

    def accept(self) -> None:
        # A skipped batch counts too, or a lasting rise would have every later batch skipped.
        if math.isfinite(self._loss):
            self._losses = [*self._losses, self._loss][-HISTORY:]


_OVER_THE_MEDIAN, _OVER_THE_LAST = 5, 2
_FIRST_STEPS, _OVER_THE_FIRST = 4, 1000
"""Layers that begin at zero make the first gradients small."""


class GradientSpike(Guard):
    """Watches for a gradient norm that is not finite, or far above the recent ones."""

    name, remembers = "gradient-spike", ("_norms",)

    def __init__(self) -> None:
        self._norms: list[float] = []

    def after_compute(self, trainer: Guardable, step: int, gradients: Gradients, totals: Totals) -> bool:
        norms, self._norm = self._norms, totals.norm
        if not (norms and math.isfinite(self._norm)):
            return not math.isfinite(self._norm)
        factor = _OVER_THE_MEDIAN if len(norms) >= _FIRST_STEPS else _OVER_THE_FIRST
        return self._norm > max(factor * median(norms), _OVER_THE_LAST * norms[-1])

    def accept(self) -> None:
        if 0 < self._norm < math.inf:
            self._norms = [*self._norms, self._norm][-HISTORY:]


_WARM_UP_STEPS = 10
_SENSITIVITY = 0.05
_RUNS_IN_A_SAMPLE = 64


def _sample_of(tensor: Tensor) -> Tensor:
    """Evenly spaced runs of a large one. Reading all of Adam's moments again would cost as much as its step."""
    if len(flat := tensor.reshape(-1)) > _SAMPLE:
        flat = flat.unfold(0, _SAMPLE // _RUNS_IN_A_SAMPLE, len(flat) // _RUNS_IN_A_SAMPLE)
    return flat.float()


class UpdateMonitor(Guard):
    """Watches the size of Adam's update, R, and the gradient norm, G, for a jump in both at once."""

    name, remembers = "update-monitor", ("_before", "_warm_up")
    looks_back = checks_updates = True

    def __init__(self) -> None:
        self._before: list[float] = []
        self._warm_up: list[float] = []

    def after_compute(self, trainer: Guardable, step: int, gradients: Gradients, totals: Totals) -> bool:
        self._size, self._norm, self._device = math.nan, totals.norm, gradients.loss.device
        return not math.isfinite(self._norm)

    def after_apply(self, trainer: Guardable, step: int) -> bool:
        moments = [each for each in trainer.moments() if each[0].numel()]
        updates = (_sample_of(first) / _sample_of(second).sqrt().add_(1e-8) for first, second in moments)
        squares = [torch.zeros((), device=self._device), *(each.square_().mean().to(self._device) for each in updates)]
        largest = trainer.world.all_gather(torch.stack(squares).max()[None]).max()
        self._size = trainer.learning_rate(step) * largest.sqrt().item()
        if not math.isfinite(self._size):
            return True
        if len(self._warm_up) < _WARM_UP_STEPS - 2:
            return False
        jump, rise = abs(self._size - self._before[0]), self._norm - self._before[1]
        return rise > 0 and jump > sum(self._warm_up) / len(self._warm_up) / (_SENSITIVITY * math.sqrt(rise))

    def accept(self) -> None:
        if math.isfinite(self._size + self._norm):
            if self._before and len(self._warm_up) < _WARM_UP_STEPS - 2:
                self._warm_up.append(abs(self._size - self._before[0]))
            self._before = [self._size, self._norm]


_HISTORY, _SHORTEST_HISTORY = 64, 16
_OVER_CLEAN, _OVER_RUNNER_UP = 2.5, 1.5


def _log_rms(tensor: Tensor) -> Tensor:
    return torch.log(torch.linalg.vector_norm(tensor.detach(), dtype=torch.float32) / tensor.numel() ** 0.5 + 1e-30)


class ResidualGain(Guard):
    """Watches each block's gain, log RMS(output) − log RMS(input), against its history and the other replicas'."""

    name, remembers = "residual-gain", ("_history", "_clean_scores")

    def __init__(self) -> None:
        self._history: list[list[list[float]]] = []
        """By step and replica: each block's lowest and highest gain among the micro-batches."""
        self._clean_scores: list[float] = []

    def begin(self, trainer: Guardable, step: int) -> None:
        self._gains: dict[str, list[Tensor]] = defaultdict(list)
        self._score: float | None = None
        self._last: tuple[Tensor, Tensor] | None = None

    def at_block(self, key: ProbeKey, inputs: Tensor, outputs: Tensor) -> None:
        before = self._last[1] if self._last and self._last[0] is inputs else _log_rms(inputs)
        self._last = outputs, _log_rms(outputs)
        self._gains[key.site].append(self._last[1] - before)

    def after_compute(self, trainer: Guardable, step: int, gradients: Gradients, totals: Totals) -> bool:
        gains, self._last = [each for site in self._gains.values() for each in torch.stack(site).aminmax()], None
        gathered = trainer.replicas.all_gather(torch.stack(gains)[None]).cpu()
        self._excess = gathered.clone()
        if (size := len(gathered)) >= 3:  # Two replicas are each as far from the other.
            for rank in range(size):
                self._excess[rank] -= gathered[torch.arange(size) != rank].quantile(0.5, dim=0)
        if not self._excess.isfinite().all():
            return True
        if len(self._history) < _SHORTEST_HISTORY // 2 or not self._fits_the_history():
            return False
        history = torch.tensor(self._history)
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
            self._history = [*(self._history if self._fits_the_history() else ()), self._excess.tolist()][-_HISTORY:]
        if self._score is not None:
            self._clean_scores = [*self._clean_scores, self._score][-_HISTORY:]

    def _fits_the_history(self) -> bool:
        """A job may resume on more ranks."""
        return not self._history or self._excess.shape == torch.tensor(self._history[0]).shape


_STEPS_BETWEEN_CHOICES = 100
_LARGEST_POWER = 40
# Scaled gradients stay below 2⁶⁰, so that neither a spike nor a square overflows.
_LARGEST_EXPONENT = 127 + 60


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

    name, remembers = "gradient-scaling", ("_powers",)

    def __init__(self) -> None:
        self._powers = [[0, 0]]
        """Each with the step after which it holds, so that a replay scales as the first attempt did."""

    def begin(self, trainer: Guardable, step: int) -> None:
        trainer.loss_scale = 2.0 ** max(each for each in self._powers if each[0] < step)[1]

    def after_compute(self, trainer: Guardable, step: int, gradients: Gradients, totals: Totals) -> bool:
        self._proposal = []
        if step % _STEPS_BETWEEN_CHOICES == 1:
            power = best_power(list(gradients.shards.values())) if gradients.shards else _LARGEST_POWER
            self._proposal = [[step, int(trainer.group.gather_integers([power], gradients.loss.device).min())]]
        return not math.isfinite(totals.norm)

    def accept(self) -> None:
        self._powers = [*self._powers, *self._proposal][-2 - LONGEST_LOOK_BACK // _STEPS_BETWEEN_CHOICES :]
