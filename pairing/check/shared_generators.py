"""Two threads that draw from one global generator get each other's numbers, whenever their order happens to change."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from pairing.check.causes import SHARED_GENERATOR, observed
from pairing.check.subjects import Runs, last_step_of
from pairing.compare.mismatch import Mismatch
from pairing.script.launch.instruments import Compiled, LaunchOptions
from pairing.script.launch.observations import Hold, Seen, Turn, read_observations
from pairing.script.launch.relaunch import Launch, as_rerun
from pairing.script.launch.runner import Outcome
from pairing.script.lines.visits import MAIN_THREAD
from pairing.store.diagnoses import Cause, Flawed, Warned

_MOST_HELD, _MOST_OF_A_KIND = 6, 2
_FIX = "give each thread or task a generator of its own, with a seed"


class Race(NamedTuple):
    """Nothing was seen to order the two draws of a turn."""

    turn: Turn
    was_overtaken: bool
    mismatch: Mismatch | None
    """The first that came of it."""

    @property
    def line(self) -> str:
        return self.turn.next_line if self.turn.thread == MAIN_THREAD else self.turn.line

    def __str__(self) -> str:
        lines = " and ".join(dict.fromkeys([self.turn.line, self.turn.next_line]))
        orders = "orders" if self.was_overtaken else "was seen to order"
        return f"two threads draw from {self.turn.generator}, at {lines}, and nothing {orders} them"

    def cause(self) -> Cause:
        return observed(SHARED_GENERATOR, f"{self}: with one held back, the tensors change", _FIX)


def shared_generator(outcome: Outcome, launch: Launch) -> Iterator[Flawed | Warned]:
    """Of a script whose runs agree, perhaps by luck."""
    if not read_observations(outcome.folder, Seen.RAN_A_THREAD):
        return
    rerun = as_rerun(outcome.options, outcome.options.limit.step or last_step_of(outcome))
    if not (race := race_in(rerun, launch)):
        return
    if race.was_overtaken and race.mismatch:
        yield Flawed(mismatch=race.mismatch, cause=race.cause(), source=race.line)
    else:
        detail = f"{race}. No tensor changed with one held back, but it may on another day; {_FIX}"
        yield Warned(kind="shared-generator", detail=detail, source=race.line)


def race_in(attach: LaunchOptions, launch: Launch, generator: str | None = None) -> Race | None:
    """One launch finds where threads take turns. In another, the earlier of each two waits for the later."""
    logged = replace(attach, logs_draws=True).with_pins(compiled=Compiled.EAGER)
    as_is, kinds, turns = launch(logged), Counter[tuple[str, ...]](), []
    for turn in map(Turn._make, read_observations(as_is.folder, Seen.TOOK_A_TURN)):
        kinds[kind := (turn.generator, turn.line, turn.next_line)] += 1
        if generator in (None, turn.generator) and kinds[kind] <= _MOST_OF_A_KIND:
            turns.append((kinds[kind], list(turn)))
    if not turns:
        return None
    firsts = [turn for _, turn in sorted(turns, key=lambda each: each[0])]
    held = launch(logged.with_pins(held_turns=firsts[:_MOST_HELD]))
    holds = [(hold, Turn(*turn)) for hold, *turn in read_observations(held.folder, Seen.HELD_BACK)]
    if not (unordered := [each for each in holds if each[0] != Hold.AWAITED]):
        return None
    hold, turn = min(unordered, key=lambda each: each[0] != Hold.OVERTAKEN)
    runs = Runs(as_is, held, 0)
    found = [] if runs.has_failed else runs.pair(attach.limit.step).first_divergence()
    return Race(turn, hold == Hold.OVERTAKEN, found[0].mismatch if found else None)
