"""The one step loop. Pairs, unpaired runs, guards and experiments differ only in their `Stepper`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from pairing.probe.tap import Tap


@dataclass(frozen=True)
class Gradients:
    """One rank's share of a step. Losses and squares add up over the ranks of a side."""

    shards: dict[str, Tensor]
    loss: Tensor
    square: Tensor


class Totals(NamedTuple):
    """Of a whole step, and the same on every rank."""

    loss: float
    norm: float
    """Of the gradient, before clipping."""


def sum_of_squares(tensors: list[Tensor]) -> Tensor:
    return torch.stack(torch._foreach_norm(tensors)).square().sum()


class Trainable(Protocol):
    """The built-in job, or a user's own loop."""

    def compute(self, step: int, tap: Tap) -> Gradients: ...

    def apply(self, step: int, gradients: Gradients, tap: Tap) -> None: ...


T = TypeVar("T", bound=Trainable)


class Stepper(Generic[T]):
    """How the two halves of a step are taken. This one just takes them."""

    def compute(self, trainer: T, step: int, tap: Tap) -> Gradients | None:
        """None ends the training before this step's update."""
        return trainer.compute(step, tap)

    def apply(self, trainer: T, step: int, gradients: Gradients, tap: Tap) -> None:
        trainer.apply(step, gradients, tap)


def train(
    trainer: T, steps: Iterable[int], tap: Tap, stepper: Stepper[T] | None = None
) -> Iterator[tuple[int, Tensor]]:
    """Yields each step once it is done, with this rank's share of its loss."""
    stepper = stepper or Stepper()
    for step in steps:
        if (gradients := stepper.compute(trainer, step, tap)) is None:
            return
        stepper.apply(trainer, step, gradients, tap)
        loss = gradients.loss
        del gradients  # Before the next step makes its own.
        yield step, loss
