"""In a diagnostic rerun, notes each line that draws from a global generator, and how often it does in each step."""

import random
from collections import Counter
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch

from pairing.attach.callers import users_line
from pairing.attach.imports import AfterImport
from pairing.attach.observations import Observations, Seen
from pairing.compare.generators import NUMPY, PYTHON, TORCH
from pairing.hardware.gpus import gpu_module
from pairing.probe.dispatch import OperatorMode, draws

_NOT_DRAWS = {"seed", "getstate", "setstate", "get_state", "set_state"}
_COUNTED_ONE_BY_ONE = 64


class DrawLog(OperatorMode):
    def __init__(self, observations: Observations, place: Callable[[], tuple[int, int] | None]) -> None:
        """`place` gives the rank and the step, or None once draws are of no more interest."""
        super().__init__()
        self._observations, self._place = observations, place
        self._counts: Counter[tuple[object, ...]] = Counter()
        self._wrap(PYTHON, random)
        AfterImport("numpy.random", partial(self._wrap, NUMPY)).__enter__()

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if draws(operator, args, kwargs) and not _is_private(kwargs.get("generator")):
            self._note(TORCH)
        return operator(*args, **kwargs)

    def _wrap(self, generator: str, module: ModuleType) -> None:
        """The module's functions are methods of its one global generator."""

        def drawing(method: Callable[..., object], *args: object, **kwargs: object) -> object:
            self._note(generator)
            return method(*args, **kwargs)

        for name, value in list(vars(module).items()):
            if type(getattr(value, "__self__", None)).__name__ in ("Random", "RandomState") and name not in _NOT_DRAWS:
                vars(module)[name] = partial(drawing, value)

    def _note(self, generator: str) -> None:
        if (place := self._place()) and (line := users_line()):
            self._counts[key := (generator, line, *place)] += 1
            if (count := self._counts[key]) <= _COUNTED_ONE_BY_ONE or count.bit_count() == 1:
                self._observations.note(Seen.DREW, *key, count)


def _is_private(generator: torch.Generator | None) -> bool:
    defaults = torch.default_generator, *gpu_module().default_generators
    return generator is not None and all(generator._cdata != each._cdata for each in defaults)  # type: ignore[attr-defined, union-attr]
