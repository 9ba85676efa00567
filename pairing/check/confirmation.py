"""Whether a pin removes a mismatch, or reruns only agreed by luck.

A mismatch that comes now and then is gone from most reruns, whatever they pin. So launches with the pin and without it
take turns, until one with it differs, or chance cannot explain that only those without it do (Fisher's test).
"""

from dataclasses import dataclass, field

from pairing.attribution.operator_tests import chance_of
from pairing.check.reruns import Reruns, is_gone
from pairing.check.subjects import Runs
from pairing.script.launch.instruments import LaunchOptions
from pairing.script.launch.runner import Outcome
from pairing.store.from_streams import StreamMismatch

CHANCE_TO_CONFIRM = 1 / 900
"""Six launches that all differ, against six with the pin that all agree, just reach it."""
# Below this rate, all the reruns that a diagnosis has could not reach that.
_LOWEST_RATE, _LAUNCHES_TO_TELL_THE_RATE = 0.25, 12


@dataclass(frozen=True)
class Score:
    differing: int
    unpinned: int
    pinned: int

    @property
    def chance(self) -> float:
        return chance_of(self.differing, self.unpinned, self.pinned)

    def __str__(self) -> str:
        return f"it came in {self.differing} of {self.unpinned} reruns with no pin, and none of {self.pinned} with it"


@dataclass
class Trials:
    """Of one divergence. Every launch that has been made counts, whatever it was made for."""

    divergence: StreamMismatch
    runs: Runs
    """They were chosen because they differ, so they do not count towards the rate."""
    unpinned: LaunchOptions
    reruns: Reruns
    score: Score | None = None
    """Of the pin that is on trial, or whose trial ended with too few mismatches."""
    _num_tried: int = 0
    _agreements: dict[tuple[str, str], bool] = field(default_factory=dict)

    def has_come_back(self, pinned: LaunchOptions) -> bool:
        return not all(map(self._all_agree, self.reruns.with_at_least(pinned)))

    def agree_so_far(self, attach: LaunchOptions, doing: str, times: int = 2) -> bool:
        """Launches it until that many have agreed, or two have not."""
        while self._all_agree(launches := self.reruns.so_far(attach)):
            if len(launches) >= times:
                return True
            self.reruns.launch(attach, doing, as_first=len(launches) % 2 == 0)
        return False

    def confirm(self, pinned: LaunchOptions, doing: str) -> bool:
        """Each pin that is tried is one more chance to be lucky, so the later ones need more."""
        self._num_tried += 1
        times = 2
        while self.agree_so_far(pinned, doing, times):
            with_it, without = self.reruns.so_far(pinned), self._unpinned()
            usual = self._usual(with_it[0], without)
            differing = sum(not (each.failure or self._agree(usual, each)) for each in without)
            self.score = score = Score(differing, len(without), len(with_it))
            if score.chance * self._num_tried <= CHANCE_TO_CONFIRM:
                return True
            if score.unpinned >= _LAUNCHES_TO_TELL_THE_RATE and score.differing < _LOWEST_RATE * score.unpinned:
                return False
            if score.unpinned < score.pinned:
                # With --vary, only one of the two runs may be able to differ.
                self.reruns.launch(self.unpinned, "with no pin", as_first=not self._agree(usual, self.runs.first))
            else:
                times = score.pinned + 1
        self.score = None
        return False

    def _unpinned(self) -> list[Outcome]:
        launches = self.reruns.so_far(self.unpinned)
        return [each for each in launches if each is not self.runs.first and each is not self.runs.other]

    def _usual(self, pinned: Outcome, unpinned: list[Outcome]) -> Outcome:
        """What a launch gives when the mismatch does not come. A pin may change that, as one thread changes a sum."""
        seen = [each for each in (self.runs.first, self.runs.other, *unpinned) if each]
        if any(self._agree(pinned, each) for each in seen):
            return pinned
        return max(seen, key=lambda one: sum(self._agree(one, other) for other in seen))

    def _all_agree(self, launches: list[Outcome]) -> bool:
        return all(self._agree(launches[0], each) for each in launches[1:])

    def _agree(self, one: Outcome, other: Outcome) -> bool:
        if (key := (one.options.scratch.folder, other.options.scratch.folder)) not in self._agreements:
            agree = is_gone(self.divergence, Runs(one, other, self.runs.number))
            self._agreements[key] = self._agreements[key[1], key[0]] = agree
        return self._agreements[key]
