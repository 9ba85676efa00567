"""Finds the operator, the line and the cause of each divergence, by rerunning up to it.

A cause is confirmed only if a rerun as it is shows the divergence again, and one with that single thing
pinned does not. The pin then stays, and the search goes on to the next divergence.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import replace

from pairing.attach.observations import Seen, read_observations
from pairing.attach.options import AttachOptions, Compiled, Pin
from pairing.compare import generators
from pairing.compare.operators import Origin, allocates
from pairing.compare.state import Item, entries
from pairing.compare.streams import StreamId
from pairing.determinism import causes, placing
from pairing.determinism.causes import cause
from pairing.determinism.explanation import Explanation
from pairing.determinism.reruns import Reruns, is_gone, up_to
from pairing.determinism.subjects import Runs, last_step_of
from pairing.probe.keys import Phase, Role
from pairing.store.events import Cause, Diagnosed, RunKind
from pairing.store.from_streams import StreamMismatch

_PIN_OF = {generators.TORCH: Pin.TORCH, generators.PYTHON: Pin.PYTHON, generators.NUMPY: Pin.NUMPY}
# These say more than that a variable named in --vary matters.
_SEEN_IN_STATE = (causes.GENERATOR_STATE, causes.ARRIVAL_ORDER, causes.DATA_POSITION, causes.RECOMPUTATION)


def first_guess(divergence: StreamMismatch, runs: Runs) -> Diagnosed:
    """What can be said with no rerun. A difference in state may have an earlier cause, so it is not yet confirmed."""
    if divergence.recomputed:
        stream = runs.first.streams.get(StreamId(divergence.process, divergence.mismatch.rank))
        buffer = next(iter(entries(stream.state_at(), Item.REWRITTEN)), None) if stream else None
        guess = cause(causes.RECOMPUTATION, True, f"it writes the buffer {buffer} twice" if buffer else "")
    elif runs.other and runs.other.leftovers:
        guess = cause(Pin.LEFTOVER, False, runs.other.leftovers[0])
    elif in_state := Explanation(runs.pair(), divergence, RunKind.CHECK).causes():
        guess = in_state[0].model_copy(update={"confirmed": False})
    else:
        guess = cause(Pin.DATA if divergence.mismatch.phase is Phase.INPUT else causes.UNKNOWN, False)
    return Diagnosed(mismatch=divergence.mismatch, cause=guess, source=divergence.source)


def diagnose(runs: Runs, attach: AttachOptions, reruns: Reruns) -> Iterator[Diagnosed]:
    """If it is cut short, what it has learned so far comes last."""
    while divergences := runs.pair(attach.stop_after).first_divergence():
        # Reruns stop before the end of the script, where it saves and uploads, unless what it saves is in question.
        last_step = attach.stop_after or (None if runs.pair().output_mismatches() else last_step_of(runs.first))
        attach = replace(attach, stop_after=last_step, stop_from_process=divergences[0].process)
        search = _Search(divergences[0], runs, attach, reruns)
        try:
            search.run()
        except TimeoutError:
            yield from search.findings("the budget for reruns ran out")
            return
        except KeyboardInterrupt:
            yield from search.findings("the search was interrupted")
            raise
        yield from search.findings()
        if not search.pins or search.has_cleared_the_rest:
            return
        attach = replace(attach, pins=[*attach.pins, *search.pins])
        try:
            runs = reruns.both(attach, "looking for a further cause")
        except TimeoutError:
            return


class _Search:
    """For the cause of one divergence."""

    def __init__(self, divergence: StreamMismatch, runs: Runs, attach: AttachOptions, reruns: Reruns) -> None:
        self.pins: list[Pin] = []
        self.has_cleared_the_rest = False
        self._divergence, self._runs, self._reruns = divergence, runs, reruns
        self._onwards, self._attach = attach, up_to(divergence, attach)
        self._found, self._remarks = first_guess(divergence, runs), list[str]()

    def run(self) -> None:
        if self._divergence.recomputed or self._try_hiding_leftovers() or self._try_generators():
            return
        if self._runs.first.is_compiled and not self._divergence.mismatch.is_saved:
            self._look_inside_compiled_code()
        self._try_pins()

    def findings(self, *remarks: str) -> Iterator[Diagnosed]:
        for each in map(self._cause_of, self.pins) if self.pins else [self._found.cause]:
            detail = "; ".join([each.detail, *self._remarks, *remarks])
            yield self._found.model_copy(update={"cause": each.model_copy(update={"detail": detail})})

    def _cause_of(self, pin: Pin) -> Cause:
        if pin is Pin.ENVIRONMENT and self._found.cause.kind in _SEEN_IN_STATE:
            return self._found.cause.model_copy(update={"confirmed": True})
        found = cause(pin, True, self._runs.other.leftovers[0] if pin is Pin.LEFTOVER and self._runs.other else "")
        if pin is Pin.DATA and read_observations(self._runs.first.folder, Seen.LISTED):
            return found.model_copy(update={"fix": f"sort directory listings, and {found.fix}"})
        return found

    def _learn(self, **fields: object) -> None:
        self._found = self._found.model_copy(update=fields)

    def _pinned(self, *pins: Pin) -> AttachOptions:
        return replace(self._attach, pins=[*self._attach.pins, *pins])

    def _try_hiding_leftovers(self) -> bool:
        """Later launches may all resume alike, so only the first run shows what a fresh start gives."""
        if self._found.cause.kind == Pin.LEFTOVER:
            self._attach = self._pinned(Pin.LEFTOVER)
            fresh = self._reruns.against(self._runs.first, self._attach, "hiding what earlier launches wrote")
            self.pins = [Pin.LEFTOVER] * is_gone(self._divergence, fresh)
        return bool(self.pins)

    def _try_generators(self) -> bool:
        """The commonest cause takes two launches: one that starts a generator as run 1 did, and one that does not."""
        differing = Explanation(self._runs.pair(), self._divergence, RunKind.CHECK).generators_that_differ()
        for name, states in differing.items():
            pin = _PIN_OF.get(name)
            is_open = pin in self._reruns.subject.pins and pin not in self._attach.pins
            if pin and is_open and generators.have_other_seeds(*states) is not False and self._try_generator(name, pin):
                return True
        return False

    def _try_generator(self, name: str, pin: Pin) -> bool:
        divergence, first = self._divergence, self._runs.first
        # Under a log of operators, torch would run compiled code eagerly, and so round otherwise than run 1.
        trace_to = [] if first.is_compiled else placing.targets(divergence, Role.SUSPECT)
        attach = replace(self._onwards, pins=self._pinned(pin).pins, trace_to=trace_to, goes_on=True)
        pinned = self._reruns.against(first, attach, f"starting {name} as in run 1")
        if not (pinned.other and is_gone(divergence, pinned)):
            return False
        logged = replace(self._attach, trace_to=trace_to, logs_draws=True, compiled=Compiled.EAGER)
        plain = self._reruns.launch(
            replace(logged, measure_against=str(pinned.other.folder)), "finding the line that draws"
        )
        if place := placing.place_of(divergence, pinned.other, plain):
            self._learn(**place.fields())
        elif trace_to or is_gone(divergence, replace(pinned, other=plain)):
            return False
        if not self._found.op:
            self._learn(
                source=next((each.line for each in placing.draws_of(divergence, plain) if each.generator == name), None)
            )
        self.pins, self.has_cleared_the_rest = [pin], not pinned.pair(self._onwards.stop_after).first_divergence()
        return True

    def _look_inside_compiled_code(self) -> None:
        """If an eager rerun differs too, the search goes on with that."""
        step, eagerly = self._attach.stop_after, replace(self._attach, compiled=Compiled.EAGER)
        eager = self._reruns.both(eagerly, "running compiled code eagerly")
        if not eager.has_failed and (placed := eager.pair(step).first_divergence()):
            self._divergence, self._attach = placed[0], up_to(placed[0], eagerly)
            self._found = first_guess(placed[0], eager).model_copy(update={"is_from_eager_rerun": True})
            return
        by_graph = self._reruns.both(replace(self._attach, compiled=Compiled.BY_GRAPH), "probing each compiled graph")
        if not by_graph.has_failed and (placed := by_graph.pair(step).first_divergence()):
            how = "the eager rerun failed" if eager.has_failed else "it shows only when compiled"
            graph = placing.graph_at(placed[0], by_graph.first)
            self._remarks.append(f"{how}, and it begins in {graph}" if graph else how)

    def _try_pins(self) -> None:
        """Finds the fewest that remove the divergence, trying the likeliest first."""
        divergence, is_seen_in_state = self._divergence, self._found.cause.kind in _SEEN_IN_STATE
        logged, place = self._log_both()
        if not place and is_gone(
            divergence, self._reruns.both(self._attach, "running it again") if logged.first.options.trace_to else logged
        ):
            self._remarks.append("it did not recur in a rerun")
            return
        assert logged.other
        clock_line = placing.line_that_seeds_by_clock(logged.other)
        likely = [
            *[Pin.CLOCK] * bool(clock_line),
            *[Pin.ENVIRONMENT] * is_seen_in_state,
            *_likely(place and place.origin),
        ]
        candidates = [pin for pin in self._reruns.subject.pins if pin not in (*self._attach.pins, Pin.LEFTOVER)]
        candidates.sort(key=lambda pin: likely.index(pin) if pin in likely else len(likely))

        def suffice(pins: list[Pin]) -> bool:
            return is_gone(divergence, self._reruns.both(self._pinned(*pins), f"pinning {', '.join(pins)}"))

        self.pins = fewest_that_suffice(candidates, suffice)
        if Pin.CLOCK in self.pins:
            self._learn(source=clock_line or self._found.source, op=None)
        elif is_seen_in_state and self.pins in ([], [Pin.ENVIRONMENT]):
            self._confirm_state(placing.line_of_the_extra_draw(divergence, logged.first, logged.other))
        elif candidates and not self.pins:
            self._remarks.append("no pin removes it")

    def _log_both(self) -> tuple[Runs, placing.Place | None]:
        divergence, attach = self._divergence, self._attach
        if self._runs.first.is_compiled and attach.compiled == Compiled.AS_IS:  # A log would make it run eagerly.
            return self._reruns.both(attach, "running it again"), None
        attach = replace(attach, logs_draws=True, trace_to=placing.targets(divergence, Role.REFERENCE))
        ours = self._reruns.launch(attach, "logging operators", as_first=True)
        attach = replace(attach, measure_against=str(ours.folder), trace_to=placing.targets(divergence, Role.SUSPECT))
        logged = self._reruns.against(ours, attach, "logging operators")
        if place := placing.place_of(divergence, ours, logged.other or ours):
            self._learn(**place.fields())
        return logged, place

    def _confirm_state(self, extra_draw: str | None) -> None:
        """It has recurred, and has no earlier cause. A generator's state must also be traced to a draw."""
        is_generator = self._found.cause.kind == causes.GENERATOR_STATE
        if is_generator and extra_draw:
            self._learn(source=extra_draw, op=None)
        self._learn(cause=self._found.cause.model_copy(update={"confirmed": bool(extra_draw) or not is_generator}))


def _likely(blamed: Origin | None) -> tuple[Pin, ...]:
    if blamed and blamed.operator.is_random:
        return (Pin.TORCH,)
    if blamed and allocates(blamed.operator.name):
        return (Pin.MEMORY,)
    if blamed and blamed.inputs_equal and not blamed.operator.name.startswith("aten.lift_fresh"):
        return (Pin.PYTHON, Pin.NUMPY, Pin.OPERATOR, Pin.THREADS)
    return ()


def fewest_that_suffice(candidates: list[Pin], suffice: Callable[[list[Pin]], bool]) -> list[Pin]:
    """Usually one pin; several where their causes meet in one probe. Earlier candidates are preferred."""
    if candidates and suffice(candidates[:1]):
        return candidates[:1]
    if len(candidates) < 2 or not suffice(candidates):
        return []
    needed: list[Pin] = []
    while candidates:
        # The shortest prefix that suffices ends in a pin that is needed.
        last = bisect_left(range(len(candidates) - 1), True, key=lambda n: suffice([*needed, *candidates[: n + 1]]))
        needed.append(candidates[last])
        candidates = candidates[:last] if last and not suffice(needed) else []
    return needed
