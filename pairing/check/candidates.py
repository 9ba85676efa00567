"""Which pins are worth a try, by what two logged reruns showed."""

from collections.abc import Container, Iterable
from dataclasses import dataclass

from pairing.check.placing import Beginning
from pairing.check.subjects import Runs
from pairing.compare import generator_states
from pairing.operators.logged import allocates
from pairing.script.launch.instruments import Pin
from pairing.script.launch.observations import Seen, read_observations

PIN_OF = {generator_states.TORCH: Pin.TORCH, generator_states.PYTHON: Pin.PYTHON, generator_states.NUMPY: Pin.NUMPY}
_OF_A_KERNEL = (Pin.OPERATOR, Pin.THREADS, Pin.ENVIRONMENT)


@dataclass(frozen=True)
class LoggedRuns:
    runs: Runs | None
    """None where a log would change what runs, as it does compiled code."""
    place: Beginning | None = None

    @property
    def clock_line(self) -> str | None:
        seeded = read_observations(self.runs.first.folder, Seen.SEEDED_BY_CLOCK) if self.runs else []
        return next((line for (line,) in seeded), None)

    def candidates(self, pins: Iterable[Pin], differing: Container[Pin], first: Iterable[Pin] = ()) -> list[Pin]:
        """The likeliest first. `differing` has the generators whose recorded states differ."""
        likely = [*([Pin.CLOCK] if self.clock_line else []), *first, *self._likely()]
        possible = (pin for pin in pins if not self._is_known_equal(pin, differing))
        return sorted(possible, key=lambda pin: likely.index(pin) if pin in likely else len(likely))

    def _is_known_equal(self, pin: Pin, differing: Container[Pin]) -> bool:
        if self.place and self.place.is_arithmetic:
            has_one_thread = all(each.operator.flags["threads"] == 1 for each in self.place.origins)
            return pin not in _OF_A_KERNEL or (pin is Pin.THREADS and has_one_thread)
        if pin in PIN_OF.values():
            return pin not in differing and pin not in self._drawn_before_seeding()
        return pin is Pin.CLOCK and not self.clock_line

    def _drawn_before_seeding(self) -> set[Pin]:
        """The recorded states are equal if the seed came afterwards, or if only a child process drew."""
        if not (self.runs and self.runs.other):
            return set()
        ours = set(read_observations(self.runs.first.folder, Seen.FIRST_DREW))
        theirs = set(read_observations(self.runs.other.folder, Seen.FIRST_DREW))
        return {PIN_OF[generator] for generator, _ in ours ^ theirs}

    def _likely(self) -> tuple[Pin, ...]:
        blamed = self.place.origin if self.place else None
        if blamed and blamed.operator.is_random:
            return (Pin.TORCH,)
        if blamed and allocates(blamed.operator.name):
            return (Pin.MEMORY,)
        has_data_source = self.runs and read_observations(self.runs.first.folder, Seen.SEEDED_BY_SYSTEM, Seen.LISTED)
        outside_torch = (Pin.PYTHON, Pin.NUMPY, *([Pin.DATA] if has_data_source else []))
        if blamed and blamed.inputs_equal and not blamed.operator.name.startswith("aten.lift_fresh"):
            return (*outside_torch, Pin.OPERATOR, Pin.THREADS)
        return outside_torch
