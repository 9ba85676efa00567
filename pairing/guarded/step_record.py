"""What it takes to compute a user's step again, and what shows that the step itself may vary."""

import copy
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pairing.guarded.copies import Generators, Settings, Values
from pairing.probe.parts import tensors_in


class Pass:
    """One micro-batch's forward and backward pass."""

    def __init__(self, run: Callable[..., object], *batch: Any, code: object) -> None:
        """`code` is the user's function that `run` calls."""
        self._run, self.batch, self.code = run, batch, code
        self._versions = self._versions_now()

    def __call__(self) -> Any:
        return self._run(*map(_with_own_containers, self.batch))

    @property
    def is_intact(self) -> bool:
        """Nothing has written to its batch."""
        return self._versions == self._versions_now()

    def _versions_now(self) -> list[int]:
        return [each._version for each in tensors_in(self.batch) if not each.is_inference()]


def _with_own_containers(value: Any) -> Any:
    """A step may pop the labels from its batch."""
    return copy.copy(value) if isinstance(value, MutableMapping) else value


@dataclass
class StepRecord:
    generators: Generators
    settings: Settings
    writes: Values | None = None
    """What the job wrote to its weights just before the step."""
    passes: list[Pass] = field(default_factory=list)
    graphs: set[tuple[int, ...]] = field(default_factory=set)
    """For each distinct attempt, a hash of each pass's autograd graph."""


def nodes_behind(loss: Tensor) -> list[Any]:
    """Of its autograd graph, in an order that depends only on the graph's shape."""
    seen, waiting = dict[Any, None](), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen[node] = None
            waiting += [following for following, _ in node.next_functions]
    return list(seen)


def has_float16(nodes: list[Any]) -> bool:
    return any(metadata.dtype is torch.float16 for node in nodes for metadata in node._input_metadata)
