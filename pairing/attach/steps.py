"""Keeps count of a script's optimizers, backward passes and losses, and says where a step is not what one expects."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.optim import Optimizer

from pairing.attach.tensors import plain_parts
from pairing.probe.digest import Digests

_MOST_OPTIMIZERS_NAMED = 4
# By then GradScaler has halved its scale far below any use.
_MOST_SKIPPED = 100


class Steps:
    def __init__(self, digests: Digests, max_passes: int | None) -> None:
        self._digests = digests
        self.optimizers: WeakKeyDictionary[Optimizer, None] = WeakKeyDictionary()
        """Those that are alive, in the order in which they were made."""
        self.has_optimizer = False
        self.loss: float | None = None
        """Of the step so far, as of the last wait for the device."""
        self.scale: Tensor | None = None
        """GradScaler's, for the next backward pass."""
        self.last_scale: float | None = None
        self._max_passes, self._num_passes = max_passes, 0
        self._names: WeakKeyDictionary[Optimizer, str] = WeakKeyDictionary()
        self._kinds: list[str] = []
        self._in_a_row = self._most_in_a_row = self._num_scale_updates = 0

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
        read_scale, self.scale = None if self.scale is None else self._digests.number(self.scale), None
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
        self._in_a_row += bool(self._num_passes)
        self._most_in_a_row = max(self._most_in_a_row, self._in_a_row)

    def note_scale_update(self) -> None:
        """If GradScaler has skipped the optimizer's step, that batch is no part of the next one's loss."""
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
