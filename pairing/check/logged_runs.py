"""Two logged reruns: where a divergence begins in them, and so which pins are worth a try."""

from collections.abc import Container, Iterable
from dataclasses import dataclass
from functools import cached_property

from pairing.check import placing
from pairing.check.lines.line_origin import LineOrigin, line_origin
from pairing.check.lines.visit_index import VisitIndex
from pairing.check.placing import Beginning
from pairing.check.reruns import Reruns, is_gone
from pairing.check.subjects import Runs
from pairing.compare import generator_states
from pairing.operators.logged import Kind, allocates, is_collective
from pairing.probe.keys import Role
from pairing.script.launch.instruments import Compiled, LaunchOptions, Pin, Tracing
from pairing.script.launch.observations import Seen, read_observations
from pairing.script.launch.runner import Outcome
from pairing.script.lines.visits import Did, Visit
from pairing.store.from_streams import StreamMismatch

PIN_OF = {generator_states.TORCH: Pin.TORCH, generator_states.PYTHON: Pin.PYTHON, generator_states.NUMPY: Pin.NUMPY}
_OF_A_KERNEL = (Pin.OPERATOR, Pin.THREADS, Pin.ENVIRONMENT)
_TRIES = 3
"""For a divergence to come again."""


@dataclass(frozen=True)
class LoggedRuns:
    divergence: StreamMismatch
    ours: Outcome
    theirs: Outcome

    @cached_property
    def place(self) -> Beginning | None:
        return placing.place_of(self.divergence, self.ours, self.theirs)

    @cached_property
    def differ(self) -> bool:
        if placing.targets(self.divergence, Role.SUSPECT):
            return bool(self.place)
        runs = Runs(self.ours, self.theirs, 0)
        return not (runs.has_failed or is_gone(self.divergence, runs))

    @cached_property
    def visits(self) -> tuple[VisitIndex, VisitIndex]:
        rank = self.place.rank if self.place else self.divergence.mismatch.rank
        return VisitIndex(self.ours, rank), VisitIndex(self.theirs, rank)

    @cached_property
    def line(self) -> LineOrigin | None:
        """Where the difference came into torch from the script's own code."""
        ours, theirs = self.visits[:: -1 if self.divergence.mismatch.only_on is Role.REFERENCE else 1]
        if not (self.differ and not self._begins_inside_torch() and (start := self._start(theirs))):
            return None
        found = line_origin(ours, theirs, start)
        source = self.place.fields().get("source") if self.place else None
        has_news = found.visit is not start or found.generator or any(each[0] != Did.PROBED for each in start.did)
        return found if has_news or source in (None, start.line) else None

    def _begins_inside_torch(self) -> bool:
        if not (origin := self.place.origin if self.place else None):
            return False
        ours, theirs = origin.operator, origin.other
        is_equal_call = origin.inputs_equal and (ours.arguments, ours.generator) == (theirs.arguments, theirs.generator)
        return is_equal_call and (ours.kind is Kind.COMPUTE or allocates(ours.name) or is_collective(ours.name))

    def _start(self, index: VisitIndex) -> Visit | None:
        mismatch, place = self.divergence.mismatch, self.place
        if mismatch.is_saved:
            return index.last_at(self.divergence.source or "")
        if place and place.origin and (visit := index.numbered(place.visits[place.origin.position])):
            return visit
        role = mismatch.only_on or Role.SUSPECT
        return index.at_probe(place.rank if place else mismatch.rank, mismatch.step, mismatch.ordinal_on(role))

    def fields(self) -> dict[str, object]:
        """Of a `Diagnosed`."""
        fields = self.place.fields() if self.place else {}
        if self.line and (line := self.line.visit.line) != fields.get("source"):
            fields |= {"source": line, "op_source": fields.get("source") if fields.get("op") else None}
        return fields

    @property
    def _seeds_by_the_clock(self) -> bool:
        return bool(self.line and self.line.clock_lines)

    def shows(self, pin: Pin) -> bool:
        """Whether the difference was seen to begin at that source, so that its removal by the pin is no luck."""
        if not (line := self.line):
            return bool(self.place and self.place.shows(pin))
        if line.generator:
            return (line.is_unseeded and PIN_OF[line.generator] is pin) or bool(self.place and self.place.shows(pin))
        at_the_line = {
            Pin.CLOCK: line.clock_lines,
            Pin.DATA: line.visit.noted(Did.SEEDED_BY_SYSTEM) or line.visit.noted(Did.LISTED),
            Pin.HASH: line.uses_a_set,
        }
        return bool(at_the_line.get(pin) or (self.place and self.place.shows(pin)))

    def candidates(self, pins: Iterable[Pin], differing: Container[Pin], first: Iterable[Pin] = ()) -> list[Pin]:
        """The likeliest first. `differing` has the generators whose recorded states differ."""
        possible = [pin for pin in pins if not self._is_known_equal(pin, differing)]
        likely = [
            *([Pin.CLOCK] if self._seeds_by_the_clock else []),
            *first,
            *filter(self.shows, possible),
            *self._likely(),
        ]
        return sorted(possible, key=lambda pin: likely.index(pin) if pin in likely else len(likely))

    def _is_known_equal(self, pin: Pin, differing: Container[Pin]) -> bool:
        if self.place and self.place.is_arithmetic:
            has_one_thread = all(each.operator.flags["threads"] == 1 for each in self.place.origins)
            return pin not in _OF_A_KERNEL or (pin is Pin.THREADS and has_one_thread)
        if pin in PIN_OF.values():
            return pin not in differing and pin not in self._drawn_before_seeding()
        return pin is Pin.CLOCK and not self._seeds_by_the_clock

    def _drawn_before_seeding(self) -> set[Pin]:
        """The recorded states are equal if the seed came afterwards, or if only a child process drew."""
        ours, theirs = (set(read_observations(each.folder, Seen.FIRST_DREW)) for each in (self.ours, self.theirs))
        return {PIN_OF[generator] for generator, _ in ours ^ theirs}

    def _likely(self) -> tuple[Pin, ...]:
        blamed = self.place.origin if self.place else None
        if blamed and blamed.operator.is_random:
            return (Pin.TORCH,)
        has_data_source = read_observations(self.ours.folder, Seen.SEEDED_BY_SYSTEM, Seen.LISTED)
        outside_torch = (Pin.PYTHON, Pin.NUMPY, *([Pin.DATA] if has_data_source else []))
        if blamed and blamed.inputs_equal and not blamed.operator.name.startswith("aten.lift_fresh"):
            return (*outside_torch, Pin.OPERATOR, Pin.THREADS)
        return outside_torch


def logging_for(
    divergence: StreamMismatch, attach: LaunchOptions, role: Role, against: Outcome | None = None
) -> LaunchOptions:
    """The later of two measures its tensor against the earlier's, and stores its block."""
    folder = str(against.folder) if against else ""
    return attach.logging(
        Tracing(placing.targets(divergence, role), measure_against=folder, stores_block=bool(against))
    )


def log_two_reruns(divergence: StreamMismatch, attach: LaunchOptions, reruns: Reruns) -> LoggedRuns:
    ours = reruns.launch(logging_for(divergence, attach, Role.REFERENCE), "logging operators and lines", as_first=True)
    for _ in range(_TRIES):
        theirs = reruns.launch(logging_for(divergence, attach, Role.SUSPECT, ours), "logging operators and lines")
        if (logged := LoggedRuns(divergence, ours, theirs)).differ:
            break
    return logged


def log_from_outside(divergence: StreamMismatch, attach: LaunchOptions, reruns: Reruns) -> LoggedRuns:
    """Compiled code runs eagerly here, with just the probes that it had. So it may round otherwise."""
    eager, doing = attach.with_pins(compiled=Compiled.EAGER_FROM_OUTSIDE), "logging the operators of compiled code"
    ours = reruns.launch(logging_for(divergence, eager, Role.SUSPECT), doing)
    return LoggedRuns(divergence, ours, reruns.launch(logging_for(divergence, eager, Role.SUSPECT, ours), doing))
