"""What the comparison found, and what the tests that followed showed."""

from collections import Counter, deque
from dataclasses import dataclass, field, replace

from pairing.compare.mismatch import Difference, Divergence, Mismatch, first_divergence
from pairing.compare.tallies import Total, Totals, Unmatched, total_of
from pairing.config.comparison import Mode
from pairing.probe.keys import Phase, Role, layer_of
from pairing.record import Event
from pairing.store.diagnoses import Diagnosed, Flawed
from pairing.store.events import Detected, Replayed, Step
from pairing.store.series import Cell

MANTISSA_BITS = {"float64": 52, "float32": 23, "float16": 10, "bfloat16": 7}


def field_of(dtype: str, bit: int, width: int) -> str:
    if dtype not in MANTISSA_BITS:
        return "integer"
    if bit == width - 1:
        return "sign"
    return "mantissa" if bit < MANTISSA_BITS[dtype] else "exponent"


@dataclass
class BitErrors:
    """Summed over the stored mismatches that are origins, and not the spread of an earlier one."""

    elements: int = 0
    zeroed: int = 0
    non_finite: int = 0
    from_zero: int = 0
    flips: Counter[tuple[str, int, str, str]] = field(default_factory=Counter)
    """By data type, bit, field and direction."""
    periods: Counter[int] = field(default_factory=Counter)

    def add(self, difference: Difference) -> None:
        self.elements += difference.elements
        self.zeroed += difference.zeroed
        self.non_finite += difference.non_finite
        self.from_zero += difference.from_zero
        for direction, counts in (("0→1", difference.bits_set), ("1→0", difference.bits_cleared)):
            for bit, count in enumerate(counts):
                if count:
                    part = field_of(difference.dtype, bit, len(counts))
                    self.flips[difference.dtype, bit, part, direction] += count
        if difference.period:
            self.periods[difference.period] += 1

    def reversed(self) -> "BitErrors":
        """The same differences, seen from the other side."""
        flips = Counter({(*key[:3], key[3][::-1]): count for key, count in self.flips.items()})
        return replace(self, zeroed=self.from_zero, from_zero=self.zeroed, flips=flips)

    def describe(self) -> str:
        parts = []
        if len(self.flips) <= 3:
            for (dtype, bit, part, direction), count in sorted(self.flips.items()):
                parts.append(f"{dtype} bit {bit} ({part}) went {direction} in {count:,} of {self.elements:,}")
        else:
            for part in ("sign", "exponent", "mantissa", "integer"):
                up, down = (
                    sum(count for key, count in self.flips.items() if key[2:] == (part, direction))
                    for direction in ("0→1", "1→0")
                )
                if up or down:
                    parts.append(f"{part} bits: {up:,} set, {down:,} cleared")
        counts = {"zeroed": self.zeroed, "NaN or infinite": self.non_finite, "should be 0": self.from_zero}
        parts += [f"{count:,} {what}" for what, count in counts.items() if count]
        parts += [f"positions repeat with period {period}" for period, _ in self.periods.most_common(1)]
        return "; ".join(parts)


class Findings:
    def __init__(self, mode: Mode | None) -> None:
        """Only a pair has a mode."""
        self.isolates_errors = mode in (Mode.LOCKSTEP, Mode.DIFF)
        """Whether every mismatch is an error of its own, and none the spread of an earlier one."""
        self.apart_since: int | None = None
        """In drift mode, the step after which the weights differ. From then on, so does everything else."""
        self.compared, self.mismatched = Totals(), Totals()
        self.unmatched: dict[Role, tuple[int, Unmatched]] = {}
        """For each side: the step of its first, and their sum."""
        self.steps_compared = 0
        """Fewer than the run's steps where a script resumed, and ran only the later ones."""
        self.steps_mismatched = 0
        """Those in which an error began. After the sides have drifted apart, every step differs and none counts."""
        self.recent: deque[Mismatch] = deque(maxlen=50)
        self.bit_errors = BitErrors()
        self.replays: list[Replayed] = []
        self.replayed_divergences: dict[int, Divergence] = {}
        self.flaws: list[Flawed] = []
        self.diagnoses: list[Diagnosed] = []
        self._mode, self._last_step = mode, -1
        self._first: Divergence | None = None
        self._open: list[Mismatch] = []  # Those of steps whose totals are still to come.
        self._unmeasured: dict[tuple[object, int], Mismatch] = {}

    @property
    def drifted_apart(self) -> bool:
        return self.apart_since is not None

    @property
    def first(self) -> Divergence | None:
        """It is final once all ranks have reported its step."""
        return self._first or first_divergence(self._open)

    @property
    def sides_that_varied(self) -> set[Role]:
        """Those that failed to repeat themselves in some replay."""
        return {replay.role for replay in self.replays if replay.unrepeated or replay.flaky}

    def in_step(self, step: int | None) -> list[Mismatch]:
        """Of a step that is still under way."""
        return [mismatch for mismatch in self._open if mismatch.step == step]

    def first_in(self, step: int) -> Divergence | None:
        return first_divergence(self.in_step(step))

    def origins_in(self, step: Step) -> list[Cell]:
        """Where its errors began."""
        if self.isolates_errors:
            return [(each.rank, each.phase, each.layer, each.tensors) for each in step.mismatched]
        first = None if self.drifted_apart else self.first_in(step.step)
        return [(each.rank, each.phase, layer_of(each.site), 1) for each in first.mismatches] if first else []

    def frequency_in(self, step: Step) -> float | None:
        """Wrong ÷ compared, in the phases whose wrong elements were counted. In lock-step that is all of them."""
        if not (counted := [each for each in step.mismatched if each.elements]):
            return None
        phases, wrong = set(Phase) if self.isolates_errors else {x.phase for x in counted}, total_of(counted).elements
        return wrong / max(total_of(each for each in step.compared if each.phase in phases).elements, wrong)

    def mismatched_overall(self) -> Total:
        """Includes the stored mismatches of a step that was cut off before its totals."""
        total = self.mismatched.overall()
        for mismatch in self.recent:
            if mismatch.step > self._last_step:
                total.add(1, mismatch.difference.elements if mismatch.difference else 0)
        if self.first and not total.tensors:  # A recomputation that differs, within runs that agree.
            total.add(1, 0)
        if self.diagnoses and (difference := self.diagnoses[0].difference):
            total.elements += difference.elements
        return total

    def apply(self, event: Event) -> None:
        match event:
            case Detected():
                self._add_mismatch(found := event.mismatch)
                self._unmeasured[found.order, found.rank] = found
            case Mismatch():
                self._add_mismatch(event)
            case Step():
                self._add_step(event)
            case Replayed():
                self.replays.append(event)
                if divergence := self.first_in(event.step) or self.first:
                    self.replayed_divergences[event.step] = divergence
            case Flawed():
                self.flaws.append(event)
            case Diagnosed():
                if event.is_from_eager_rerun and not self.diagnoses:
                    self._first = first_divergence([event.mismatch])
                self.diagnoses.append(event)

    def _add_mismatch(self, mismatch: Mismatch) -> None:
        detected = self._unmeasured.pop((mismatch.order, mismatch.rank), None)
        for mismatches in (self._open, self.recent):
            if detected and detected in mismatches:
                mismatches.remove(detected)
            mismatches.append(mismatch)

    def _add_step(self, step: Step) -> None:
        self._last_step = step.step
        self.steps_compared += bool(step.complete and step.step and step.compared)
        self.steps_mismatched += bool(step.mismatched) and not self.drifted_apart
        self.compared.add(step.compared)
        self.mismatched.add(step.mismatched)
        for each in step.unmatched:
            since, so_far = self.unmatched.get(each.role, (step.step, each._replace(tensors=0)))
            self.unmatched[each.role] = since, so_far._replace(tensors=so_far.tensors + each.tensors)
        if first := first_divergence(due := [mismatch for mismatch in self._open if mismatch.step <= step.step]):
            self._open = [mismatch for mismatch in self._open if mismatch.step > step.step]
            self._first = self._first or first
            for mismatch in due if self.isolates_errors else first.mismatches:
                if mismatch.difference:
                    self.bit_errors.add(mismatch.difference)
        if self._mode is Mode.DRIFT and not self.drifted_apart:
            has_parted = any(tally.phase in (Phase.INIT, Phase.UPDATE) for tally in step.mismatched)
            self.apart_since = step.step if has_parted else None
