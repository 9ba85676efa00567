"""In a diagnostic rerun, notes each line that draws from a global generator, and how often it does in each step.

It starts with the process, and so needs only the standard library.
"""

import os
import pickle
import random
import zlib
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial, wraps
from types import ModuleType
from typing import Any

from pairing.compare.generator_states import NUMPY, PYTHON
from pairing.probe.callers import is_importing_a_library, line_that_asked, users_line
from pairing.script.hooks.imports import AfterImport
from pairing.script.launch.observations import Observations, Seen, Turn
from pairing.script.lines.line_log import LineLog
from pairing.script.lines.visits import Did
from pairing.script.pins.turns import Turns

_SEEDS, _GETTERS = {"seed", "setstate", "set_state"}, {"getstate", "get_state"}
_COUNTED_ONE_BY_ONE = 64


class DrawLog:
    def __init__(self, observations: Observations, lines: LineLog | None, held: Iterable[Turn]) -> None:
        self.follow(lambda: (int(os.environ.get("RANK") or 0), 0))
        self.lines, self._observations = lines, observations
        self._turns = Turns(observations, held, lambda: (self._place() or (0, 0))[0])
        self._counts: Counter[tuple[object, ...]] = Counter()
        self._have_drawn: set[tuple[int, str]] = set()
        get_state = random.getstate
        self._wrap(PYTHON, random, lambda: hash(get_state()[1]))
        self._watch_private_generators(random.Random, "seed", lambda _self, a=None, *_, **__: a is None)
        AfterImport("numpy.random", self._on_numpy).__enter__()
        os.register_at_fork(after_in_child=self._turns.forget)

    def follow(self, place: Callable[[], tuple[int, int] | None]) -> None:
        """`place` gives the rank and the step, or None once draws are of no more interest."""
        self._place = place

    def note(self, generator: str, state: Callable[[], int]) -> None:
        """Call it before the draw. The state at a process's first tells whether the generator was seeded in time."""
        if (place := self._place()) and (line := users_line()):
            self._turns.before_draw(generator, line)
            self._counts[key := (generator, line, *place)] += 1
            if (count := self._counts[key]) <= _COUNTED_ONE_BY_ONE or count.bit_count() == 1:
                self._observations.note(Seen.DREW, *key, count)
        if (first := (os.getpid(), generator)) not in self._have_drawn and not is_importing_a_library():
            self._have_drawn.add(first)
            self._observations.note(Seen.FIRST_DREW, generator, state())
        if self.lines and not (self.lines.visit is None or is_importing_a_library()):
            self.lines.note(Did.DREW, generator, then=state)

    def noting(
        self, what: Did, generator: str, call: Callable[..., object], state: Callable[[], int]
    ) -> Callable[..., object]:
        """`call` seeds a generator, or gives its state."""

        @wraps(call)
        def call_and_note(*args: object, **kwargs: object) -> object:
            result = call(*args, **kwargs)
            if self.lines and what is Did.SEEDED:
                self.lines.note_seed(generator, state())
            elif self.lines:
                self.lines.note(what, generator, state())
            return result

        return call_and_note

    def _on_numpy(self, module: ModuleType) -> None:
        get_state = module.get_state
        self._wrap(NUMPY, module, lambda: zlib.crc32(pickle.dumps(get_state(legacy=False))))
        self._watch_private_generators(module.bit_generator, "randbits", lambda *_: True)

    def _wrap(self, generator: str, module: ModuleType, state: Callable[[], int]) -> None:
        """The module's functions are methods of its one global generator."""

        def drawing(method: Callable[..., object], *args: object, **kwargs: object) -> object:
            self.note(generator, state)
            return method(*args, **kwargs)

        for name, value in list(vars(module).items()):
            if name in _SEEDS | _GETTERS:
                vars(module)[name] = self.noting(
                    Did.SEEDED if name in _SEEDS else Did.SAVED_STATE, generator, value, state
                )
            elif type(getattr(value, "__self__", None)).__name__ in ("Random", "RandomState"):
                vars(module)[name] = partial(drawing, value)

    def _watch_private_generators(self, owner: object, name: str, is_unseeded: Callable[..., bool]) -> None:
        seed = getattr(owner, name)

        def watched(*args: Any, **kwargs: Any) -> Any:
            if is_unseeded(*args, **kwargs) and (line := line_that_asked()):
                self._observations.note(Seen.SEEDED_BY_SYSTEM, line)
            if self.lines and is_unseeded(*args, **kwargs) and not is_importing_a_library():
                self.lines.note(Did.SEEDED_BY_SYSTEM)
            return seed(*args, **kwargs)

        setattr(owner, name, watched)
