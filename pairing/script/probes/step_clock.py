"""Where a script is: its step, which is one optimizer step, and its backward passes, losses and probes so far."""

import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from pairing.compare.streams import StepEnd
from pairing.probe.digest import Digests
from pairing.probe.keys import Phase
from pairing.probe.parts import plain_parts

_MOST_OPTIMIZERS_NAMED = 4
# By then GradScaler has halved its scale far below any use.
_MOST_SKIPPED = 100


class StepClock:
    def __init__(self, digests: Digests, max_passes: int | None) -> None:
        self._digests = digests
        self.optimizers: WeakKeyDictionary[Optimizer, None] = WeakKeyDictionary()
        """Those that are alive, in the order in which they were made."""
        self.has_optimizer = False
        self._scale: Tensor | None = None
        """GradScaler's, for the next backward pass."""
        self.last_scale: float | None = None
        self._max_passes, self._num_passes = max_passes, 0
        self._names: WeakKeyDictionary[Optimizer, str] = WeakKeyDictionary()
        self._kinds: list[str] = []
        self._in_a_row = self._most_in_a_row = self._num_scale_updates = 0
        self._begin(0)

    def _begin(self, step: int) -> None:
        self.step, self.ordinal, self.has_computed, self._began = step, 0, False, time.perf_counter()
        self.occurrences: dict[tuple[Phase, str], int] = {}
        self.loss: float | None = None
        """Of the step so far, as of the last wait for the device."""

    def end_step(self, complete: bool) -> StepEnd:
        end = StepEnd(self.step, complete, self.loss, time.perf_counter() - self._began)
        self._begin(self.step + 1)
        return end

    @property
    def is_at_limit(self) -> bool:
        """With no optimizer, `--steps` counts backward passes. Nor does it wait for ever for a first step."""
        if self.has_optimizer:
            return self._max_passes is not None and not self._kinds and self._num_scale_updates >= _MOST_SKIPPED
        return self._num_passes == self._max_passes

    def parameters(self) -> Iterator[Tensor]:
        return (each for optimizer in self.optimizers for group in optimizer.param_groups for each in group["params"])

    def note_optimizer(self, optimizer: Optimizer) -> None:
        self.optimizers[optimizer], self.has_optimizer = None, True

    def note_backward(self, roots: Iterable[Tensor], on_loss: Callable[[float | None], object] | None) -> None:
        """`on_loss` is given this pass's loss, without the scale, once the device has delivered it."""
        self._num_passes, self._in_a_row = self._num_passes + 1, 0
        read_scale, self._scale = None if self._scale is None else self._digests.number(self._scale), None
        parts = [part for root in roots if root.numel() == 1 for part in plain_parts(root)]
        numbers = [self._digests.number(part if part.numel() == 1 else part.sum()) for part in parts]

        def add_loss() -> None:
            scale, loss = read_scale() if read_scale else 1.0, None
            self.last_scale = scale if scale != 1 or self.last_scale else None
            if numbers:
                loss = sum(read() for read in numbers) / (scale or 1)
                self.loss = (self.loss or 0.0) + loss
            if on_loss:
                on_loss(loss)

        self._digests.then(add_loss)

    def note_step(self, optimizer: Optimizer) -> None:
        self.note_optimizer(optimizer)
        self.has_computed = True
        self._in_a_row += bool(self._num_passes)
        self._most_in_a_row = max(self._most_in_a_row, self._in_a_row)

    def note_scale(self, scaler: GradScaler) -> None:
        self._scale = scaler._scale if scaler.is_enabled() else None

    def note_scale_update(self, scaler: GradScaler) -> None:
        """If GradScaler has skipped the optimizer's step, that batch is no part of the next one's loss."""
        if scaler.is_enabled():
            self._num_scale_updates += 1
            self._digests.then(partial(setattr, self, "loss", None))

    def name_of(self, optimizer: Optimizer) -> str:
        """Its class, with a number from the second of that class to step."""
        if optimizer not in self._names:
            self._kinds.append(kind := type(optimizer).__name__)
            self._names[optimizer] = f"{kind}#{number}" if (number := self._kinds.count(kind)) > 1 else kind
        return self._names[optimizer]

    def notes(self) -> list[str]:
        kinds = ", ".join(self._kinds[:_MOST_OPTIMIZERS_NAMED])
        if (calls := self._most_in_a_row) > 1:
            return [f"{calls} optimizer steps ({kinds}) follow one backward pass, and each counts as a step here"]
        if len(self._kinds) > 1:
            return [
                f"{len(self._kinds)} optimizers ({kinds}) take turns, and a step of any of them counts as a step here"
            ]
        return []
