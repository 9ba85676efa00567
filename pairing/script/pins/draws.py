"""In a diagnostic rerun, notes each line that draws from a global generator, and how often it does in each step.

It starts with the process, and so needs only the standard library.
"""

import os
import random
import zlib
from collections import Counter
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from pairing.compare.generator_states import NUMPY, PYTHON
from pairing.probe.callers import is_importing_a_library, line_that_asked, users_line
from pairing.script.hooks.imports import AfterImport
from pairing.script.launch.observations import Observations, Seen

_NOT_DRAWS = {"seed", "getstate", "setstate", "get_state", "set_state"}
_COUNTED_ONE_BY_ONE = 64


class DrawLog:
    def __init__(self, observations: Observations) -> None:
        self.follow(lambda: (int(os.environ.get("RANK") or 0), 0))
        self._observations = observations
        self._counts: Counter[tuple[object, ...]] = Counter()
        self._have_drawn: set[tuple[int, str]] = set()
        self._wrap(PYTHON, random, random.getstate)
        self._watch_private_generators(random.Random, "seed", lambda _self, a=None, *_, **__: a is None)
        AfterImport("numpy.random", self._on_numpy).__enter__()

    def follow(self, place: Callable[[], tuple[int, int] | None]) -> None:
        """`place` gives the rank and the step, or None once draws are of no more interest."""
        self._place = place

    def note(self, generator: str, state: Callable[[], object]) -> None:
        """Call it before the draw. The state at a process's first tells whether the generator was seeded in time."""
        if (first := (os.getpid(), generator)) not in self._have_drawn and not is_importing_a_library():
            self._have_drawn.add(first)
            self._observations.note(Seen.FIRST_DREW, generator, zlib.crc32(repr(state()).encode()))
        if (place := self._place()) and (line := users_line()):
            self._counts[key := (generator, line, *place)] += 1
            if (count := self._counts[key]) <= _COUNTED_ONE_BY_ONE or count.bit_count() == 1:
                self._observations.note(Seen.DREW, *key, count)

    def _on_numpy(self, module: ModuleType) -> None:
        self._wrap(NUMPY, module, module.get_state)
        self._watch_private_generators(module.bit_generator, "randbits", lambda *_: True)

    def _wrap(self, generator: str, module: ModuleType, state: Callable[[], object]) -> None:
        """The module's functions are methods of its one global generator."""

        def drawing(method: Callable[..., object], *args: object, **kwargs: object) -> object:
            self.note(generator, state)
            return method(*args, **kwargs)

        for name, value in list(vars(module).items()):
            if type(getattr(value, "__self__", None)).__name__ in ("Random", "RandomState") and name not in _NOT_DRAWS:
                vars(module)[name] = partial(drawing, value)

    def _watch_private_generators(self, owner: object, name: str, is_unseeded: Callable[..., bool]) -> None:
        seed = getattr(owner, name)

        def watched(*args: Any, **kwargs: Any) -> Any:
            if is_unseeded(*args, **kwargs) and (line := line_that_asked()):
                self._observations.note(Seen.SEEDED_BY_SYSTEM, line)
            return seed(*args, **kwargs)

        setattr(owner, name, watched)
