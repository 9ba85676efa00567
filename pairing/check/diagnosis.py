"""Finds the operator, the line and the cause of each divergence, by rerunning up to it.

Two logged reruns show where it begins, and the operator or line there may show its cause by itself. Otherwise a cause
is confirmed if a rerun with that one source pinned no longer shows the divergence, and that was no luck: the runs
recorded the source to differ where the divergence began, or enough reruns agree. The pin then stays, and the search
goes on to the next divergence. A cause that rests on its pin is withdrawn if its divergence comes back meanwhile.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from pairing.check import causes, placing
from pairing.check.agreement import cache_read_by
from pairing.check.alone.device_tests import DeviceTests
from pairing.check.causes import cause
from pairing.check.confirmation import Trials
from pairing.check.interrogation import Answer, interrogate
from pairing.check.lines.line_origin import LineOrigin
from pairing.check.logged_runs import PIN_OF, LoggedRuns, log_from_outside, log_two_reruns
from pairing.check.pins import fewest_that_suffice, pinned
from pairing.check.reruns import Reruns, is_gone, up_to
from pairing.check.shared_generators import race_in
from pairing.check.state_causes import Explanation
from pairing.check.subjects import Runs, last_step_of
from pairing.check.unexplained import from_the_logs, from_the_probe
from pairing.check.unseeded import unseeded
from pairing.compare.generator_states import TORCH, have_other_seeds
from pairing.compare.recorded_state import Item, entries
from pairing.compare.streams import StreamId
from pairing.probe.keys import Phase
from pairing.script.launch.instruments import Compiled, LaunchOptions, Pin
from pairing.script.launch.observations import Seen, read_observations
from pairing.script.lines.visits import Did
from pairing.store.diagnoses import Cause, Diagnosed
from pairing.store.from_streams import StreamMismatch
from pairing.store.kinds import RunKind

_PLAIN_TRIES = 4
"""For a divergence to come again."""
_CHANCE_TO_SUGGEST = 0.05
# These say more than that a variable named in --vary matters.
_SEEN_IN_STATE = (causes.GENERATOR_STATE, causes.ARRIVAL_ORDER, causes.DATA_POSITION, causes.RECOMPUTATION)


def first_guess(divergence: StreamMismatch, runs: Runs) -> Diagnosed:
    """What can be said with no rerun. A difference in state may have an earlier cause, so it is not yet confirmed."""
    if divergence.recomputed:
        stream = runs.first.streams.get(StreamId(divergence.process, divergence.mismatch.rank))
        buffer = next(iter(entries(stream.state_at(), Item.REWRITTEN)), None) if stream else None
        guess = cause(causes.RECOMPUTATION, True, f"it writes the buffer {buffer} twice" if buffer else "")
    elif runs.other and (leftover := cache_read_by(runs.other)):
        guess = cause(Pin.LEFTOVER, False, leftover)
    elif in_state := Explanation(runs.pair(), divergence, RunKind.CHECK).causes():
        guess = in_state[0].model_copy(update={"confirmed": False})
    else:
        guess = from_the_probe(divergence.mismatch)
    return Diagnosed(mismatch=divergence.mismatch, cause=guess, source=divergence.source)


def diagnose(runs: Runs, attach: LaunchOptions, reruns: Reruns, tests: DeviceTests) -> Iterator[Diagnosed]:
    """If it is cut short, what it has learned so far comes last."""
    searches: list[_Search] = []
    try:
        with suppress(TimeoutError):
            _search_in_turn(searches, runs, attach, reruns, tests)
    except KeyboardInterrupt:
        yield from (found for each in searches for found in each.findings("the search was interrupted"))
        raise
    yield from (found for each in searches for found in each.findings("the budget for reruns ran out"))


def _search_in_turn(
    searches: "list[_Search]", runs: Runs, attach: LaunchOptions, reruns: Reruns, tests: DeviceTests
) -> None:
    while divergences := runs.pair(attach.limit.step).first_divergence():
        if any(each.has_come_back() for each in searches):
            return
        # Reruns stop before the end of the script, where it saves and uploads, unless what it saves is in question.
        last_step = attach.limit.step or (None if runs.pair().output_mismatches() else last_step_of(runs.first))
        attach = attach.up_to(last_step, divergences[0].process)
        searches.append(search := _Search(divergences[0], runs, attach, reruns))
        search.run(tests)
        if not search.pins or search.has_cleared_the_rest:
            return
        attach = search.with_its_pins(attach)
        done = reruns.so_far(attach)
        runs = Runs(done[0], done[1], reruns.number) if done[1:] else reruns.both(attach, "looking for a further cause")


class _Search:
    """For the cause of one divergence."""

    def __init__(self, divergence: StreamMismatch, runs: Runs, attach: LaunchOptions, reruns: Reruns) -> None:
        self.pins: list[Pin] = []
        self.has_cleared_the_rest = self._is_done = False
        self._divergence, self._runs, self._reruns = divergence, runs, reruns
        self._onwards, self._attach = attach, up_to(divergence, attach)
        self._found, self._remarks = first_guess(divergence, runs), list[str]()
        self._trials, self._on_trial = Trials(divergence, runs, self._attach, reruns), list[Pin]()
        self._answer: Answer | None = None
        self._line: LineOrigin | None = None

    def run(self, tests: DeviceTests) -> None:
        if not (self._divergence.recomputed or self._try_hiding_leftovers() or self._try_generators()):
            if self._runs.first.is_compiled and not self._divergence.mismatch.is_saved:
                self._look_inside_compiled_code()
            logged = self._read_logs()
            if not self._interrogate(logged or log_from_outside(self._divergence, self._attach, self._reruns), tests):
                self._try_pins(logged)
        self._is_done = True

    def with_its_pins(self, attach: LaunchOptions) -> LaunchOptions:
        return pinned(attach, self.pins, self._runs.first, self._line)

    def has_come_back(self) -> bool:
        return bool(self.pins) and self._trials.has_come_back(self.with_its_pins(self._attach))

    def findings(self, if_cut_short: str) -> Iterator[Diagnosed]:
        found, remarks, score = [self._found.cause], list(self._remarks), self._trials.score
        if self._answer:
            found = [self._answer.cause] if self._answer.cause else []
        elif self.has_come_back():
            found = [from_the_probe(self._divergence.mismatch)]
            remarks.append(f"it came back with {', '.join(self.pins)} pinned, so that is not its cause")
        elif self.pins:
            found = list(map(self._cause_of, self.pins))
        elif score and score.chance < _CHANCE_TO_SUGGEST:
            found = [cause(pin, False, f"{score}: too few to rule out luck") for pin in self._on_trial]
        elif score:
            remarks.append(f"it came in only {score.differing} of {score.unpinned} reruns, too few to test a pin")
        for each in found:
            detail = "; ".join([each.detail, *remarks, *([] if self._is_done else [if_cut_short])])
            yield self._found.model_copy(update={"cause": each.model_copy(update={"detail": detail})})

    def _cause_of(self, pin: Pin) -> Cause:
        if pin is Pin.ENVIRONMENT and self._found.cause.kind in _SEEN_IN_STATE:
            return self._found.cause.model_copy(update={"confirmed": True})
        read = cache_read_by(self._runs.other) if pin is Pin.LEFTOVER and self._runs.other else None
        found = cause(pin, True, read or "")
        if pin is Pin.DATA and self._line and self._line.visit.noted(Did.SEEDED_BY_SYSTEM):
            return causes.observed(
                pin, "a private generator is made with no seed", "give it one: no global seed reaches it"
            )
        if pin is Pin.DATA and read_observations(self._runs.first.folder, Seen.LISTED):
            return found.model_copy(update={"fix": f"sort directory listings, and {found.fix}"})
        return found

    def _learn(self, **fields: object) -> None:
        self._found = self._found.model_copy(update=fields)

    def _with(self, pins: list[Pin]) -> LaunchOptions:
        return pinned(self._attach, pins, self._runs.first, self._line)

    def _confirm(self, pins: list[Pin]) -> bool:
        self._on_trial = pins
        return self._trials.confirm(self._with(pins), f"pinning {', '.join(pins)}")

    def _try_hiding_leftovers(self) -> bool:
        """Later launches may all resume alike, so only the first run shows what a fresh start gives."""
        if self._found.cause.kind != Pin.LEFTOVER:
            return False
        hidden = self._with([Pin.LEFTOVER])
        fresh = self._reruns.against(self._runs.first, hidden, "hiding what earlier launches wrote")
        is_loaded = self._divergence.mismatch.phase is Phase.INIT
        if is_gone(self._divergence, fresh) and (is_loaded or self._confirm([Pin.LEFTOVER])):
            self.pins = [Pin.LEFTOVER]
        else:
            self._attach, self._trials = hidden, replace(self._trials, unpinned=hidden, score=None)
            if not fresh.has_failed:
                self._learn(cause=first_guess(self._divergence, fresh).cause)
        return bool(self.pins)

    def _generators_that_differ(self) -> dict[Pin, str]:
        """By the recorded states. One with the same seed on both sides has only been drawn from more often."""
        differing = Explanation(self._runs.pair(), self._divergence, RunKind.CHECK).generators_that_differ()
        unseeded = [name for name, states in differing.items() if have_other_seeds(*states) is not False]
        return {PIN_OF.get(name, Pin.TORCH): name for name in reversed(unseeded)}  # The others are of torch's devices.

    def _untried_pins(self) -> list[Pin]:
        done = {*self._attach.pins.names, Pin.LEFTOVER, *([Pin.OPERATOR] if self._attach.pins.deterministic else [])}
        return [pin for pin in self._reruns.subject.pins if pin not in done]

    def _try_generators(self) -> bool:
        """Weights are drawn from torch's. If its seed comes only afterwards, the recorded states are equal."""
        differing = self._generators_that_differ()
        if self._divergence.mismatch.phase is Phase.INIT:
            differing.setdefault(Pin.TORCH, TORCH)
        for pin in (pin for pin in self._untried_pins() if differing.get(pin) in PIN_OF):
            if found := unseeded(differing[pin], self._divergence, self._runs, self._onwards, self._reruns):
                self._learn(**found.fields)
                self.pins, self.has_cleared_the_rest = [pin], found.is_the_only_cause
                return True
        return False

    def _look_inside_compiled_code(self) -> None:
        """If an eager rerun differs too, the search goes on with that."""
        step, eagerly = self._attach.limit.step, self._attach.with_pins(compiled=Compiled.EAGER)
        eager = self._reruns.both(eagerly, "running compiled code eagerly")
        if not eager.has_failed and (placed := eager.pair(step).first_divergence()):
            self._divergence, self._runs, self._attach = placed[0], eager, up_to(placed[0], eagerly)
            self._trials = Trials(placed[0], eager, self._attach, self._reruns)
            self._found = first_guess(placed[0], eager).model_copy(update={"is_from_eager_rerun": True})
            return
        by_graph = self._reruns.both(self._attach.with_pins(compiled=Compiled.BY_GRAPH), "probing each compiled graph")
        if not by_graph.has_failed and (placed := by_graph.pair(step).first_divergence()):
            how = "the eager rerun failed" if eager.has_failed else "it shows only when compiled"
            graph = placing.graph_at(placed[0], by_graph.first)
            self._remarks.append(f"{how}, and it begins in {graph}" if graph else how)

    def _read_logs(self) -> LoggedRuns | None:
        if self._runs.first.is_compiled and self._attach.pins.compiled == Compiled.AS_IS:
            return None  # A log would make it run eagerly.
        logged = log_two_reruns(self._divergence, self._attach, self._reruns)
        self._learn(**logged.fields())
        self._line = logged.line
        is_arithmetic = logged.place and logged.place.is_arithmetic  # Whatever else differs has not fed it.
        if (seen := from_the_logs(logged)) and (is_arithmetic or self._found.cause.kind == causes.UNKNOWN):
            self._learn(cause=seen)
        return logged

    def _interrogate(self, logged: LoggedRuns, tests: DeviceTests) -> bool:
        """Whether that settles it."""
        launch = partial(self._reruns.launch, doing="holding a thread back")
        if not (answer := interrogate(logged, tests, partial(race_in, self._attach, launch))):
            return False
        self._learn(**answer.fields, cause=answer.cause or self._found.cause)
        self._remarks += filter(None, [answer.ruled_out])
        if answer.is_final:
            self._answer, self.pins = answer, [answer.pin] if answer.pin in self._untried_pins() else []
        return answer.is_final

    def _try_pins(self, logged: LoggedRuns | None) -> None:
        """Finds the fewest that remove the divergence, trying the likeliest first."""
        if not (logged and logged.differ) and self._trials.agree_so_far(self._attach, "running it again", _PLAIN_TRIES):
            self._remarks.append(f"it did not recur in {_PLAIN_TRIES} reruns")
            return
        is_seen_in_state = self._found.cause.kind in _SEEN_IN_STATE
        first, differing = [Pin.ENVIRONMENT] if is_seen_in_state else [], self._generators_that_differ()
        if is_seen_in_state and self._line and self._line.visit.noted(Did.WAITED):
            candidates = first if Pin.ENVIRONMENT in self._untried_pins() else []  # No pin orders other threads.
        elif logged:
            candidates = logged.candidates(self._untried_pins(), differing, first)
        else:
            unseen = (
                pin for pin in self._untried_pins() if pin in differing or pin not in (*PIN_OF.values(), Pin.CLOCK)
            )
            candidates = sorted(unseen, key=lambda pin: pin not in (*first, *differing))

        def suffice(pins: list[Pin]) -> bool:
            """Reruns that are expected to agree go on to the end, and so also show whether there is a further cause."""
            is_likely = logged and pins and all(map(logged.shows, pins))
            attach = pinned(self._onwards if is_likely else self._attach, pins, self._runs.first, self._line)
            return self._trials.agree_so_far(attach, f"pinning {', '.join(pins)}")

        tried: list[list[Pin]] = [[]]
        # A pin that agreed by luck fails its trial, and the search goes on.
        while not (self.pins or self._trials.score):
            if (pins := fewest_that_suffice(candidates, suffice)) in tried:
                break
            tried.append(pins)
            is_shown = logged and all(map(logged.shows, pins))
            if suffice(pins) and (is_shown or pins == first or self._confirm(pins)):
                self.pins = pins
        if is_seen_in_state and self.pins in ([], first):
            self._confirm_state(logged)
        elif candidates and not (self.pins or self._trials.score):
            has_failed = any(each.failure for each in self._reruns.so_far(self._with(candidates)))
            self._remarks.append("a pinned rerun failed" if has_failed else f"pins ruled out {', '.join(candidates)}")

    def _confirm_state(self, logged: LoggedRuns | None) -> None:
        """It has recurred, and has no earlier cause. A generator's state must also be traced to a draw."""
        is_generator, extra_draw = self._found.cause.kind == causes.GENERATOR_STATE, None
        if is_generator and logged:
            extra_draw = placing.line_of_the_extra_draw(self._divergence, logged.ours, logged.theirs)
        if extra_draw:
            self._learn(source=extra_draw, op=None, op_source=None)
        if is_confirmed := bool(extra_draw) or not is_generator:
            self._trials.score = None
        elif self.pins and not self._confirm(self.pins):
            self.pins = []
        self._learn(cause=self._found.cause.model_copy(update={"confirmed": is_confirmed}))
