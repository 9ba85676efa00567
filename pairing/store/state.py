"""Everything that is known about a run so far, folded from its events."""

import math
from array import array
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from pairing.attach.options import SCRIPT
from pairing.compare.tallies import Total, Totals
from pairing.config.options import Mode
from pairing.errors import UsageError
from pairing.probe.keys import Phase, Role, layer_of
from pairing.store.bit_errors import BitErrors
from pairing.store.events import (
    Alarm,
    Checkpointed,
    Covered,
    Detected,
    Diagnosed,
    Ended,
    Event,
    Failed,
    Failure,
    Finished,
    Joined,
    Mismatch,
    Provenance,
    Replayed,
    Resumed,
    Scores,
    Sized,
    Started,
    StateChecked,
    Step,
    Voted,
)
from pairing.store.handshake import Differences
from pairing.store.series import Cell, Series
from pairing.store.training import is_spike


@dataclass(frozen=True)
class Divergence:
    """The earliest of some mismatches, and every rank that differed at that probe."""

    mismatch: Mismatch
    ranks: tuple[int, ...]

    @classmethod
    def of(cls, mismatches: list[Mismatch]) -> "Divergence":
        first = min(mismatches, key=lambda mismatch: (mismatch.position, mismatch.rank))
        return cls(first, tuple(sorted(each.rank for each in mismatches if each.position == first.position)))

    @property
    def rank(self) -> int | None:
        """Where several ranks first differ together, none is blamed."""
        return self.ranks[0] if len(self.ranks) == 1 else None

    def cells(self) -> list[Cell]:
        return [(rank, self.mismatch.phase, layer_of(self.mismatch.site), 1) for rank in self.ranks]


class RunState:
    def __init__(self, started: Started) -> None:
        self.started = started
        self.job = started.job
        self.injected = started.job.inject + started.trace_injected
        self.ranks: dict[Role, dict[int, Joined]] = {role: {} for role in started.roles}
        self.steps = 0
        self.steps_compared = 0
        """Fewer than `steps` where a script resumed, and ran only the later ones."""
        self.steps_mismatched = 0
        """Those in which an error began. Once the sides have drifted apart, none can be told."""
        self.last_step: Step | None = None
        self.compared = Totals()
        self.mismatched = Totals()
        self.losses = {role: array("d") for role in started.roles}
        self.spikes: dict[Role, list[int]] = {role: [] for role in started.roles}
        self.step_seconds = array("d")
        self.stepping_seconds = self.waiting_seconds = 0.0
        self.training_seconds = 0.0
        """With the time before the first step, which counts towards `--duration`."""
        self.series = Series()
        self.wcnts: float | None = None
        self.last_drift: Step | None = None
        self.drifted_apart = False
        self.recent: deque[Mismatch] = deque(maxlen=50)
        self.evidence = BitErrors()
        self.replays: list[Replayed] = []
        self.replayed_origins: dict[int, Divergence] = {}
        self.state_checks: list[StateChecked] = []
        self.provenance: dict[tuple[Role, int], Provenance] = {}
        self.vote: Voted | None = None
        self.covered: Covered | None = None
        self.diagnoses: list[Diagnosed] = []
        self.alarms: list[Alarm] = []
        self.scores: Scores | None = None
        self.final_digests: dict[Role, str] = {}
        self.failure: Failed | None = None
        self.ended: Ended | None = None
        self.checkpoint: Checkpointed | None = None
        self.interruptions: list[Failed | None] = []
        """What stopped the run before each time that it resumed, where that is known."""
        self._first: Divergence | None = None
        self._open: list[Mismatch] = []  # Those of steps whose totals are still to come.
        self._unmeasured: dict[tuple[tuple[int, int], int], Mismatch] = {}

    @classmethod
    def of(cls, events: Iterable[Event]) -> "RunState":
        stream = iter(events)
        if not isinstance(started := next(stream, None), Started):
            raise UsageError("this run's events do not begin with its start")
        state = cls(started)
        for event in stream:
            state.apply(event)
        return state

    def apply(self, event: Event) -> None:
        match event:
            case Sized():
                self.job = event.job
            case Checkpointed():
                self.checkpoint = event
            case Resumed():
                self.interruptions.append(self.failure)
                self.failure = self.ended = None
                self.final_digests = {}
            case Joined():
                self.ranks[event.role][event.rank] = event
            case Detected():
                self._apply_mismatch(found := event.mismatch)
                self._unmeasured[found.position, found.rank] = found
            case Mismatch():
                self._apply_mismatch(event)
            case Step():
                self._apply_step(event)
            case Replayed():
                self.replays.append(event)
                if origin := self.origin_in(event.step) or self.first:
                    self.replayed_origins[event.step] = origin
            case StateChecked():
                self.state_checks.append(event)
            case Provenance():
                self.provenance[event.role, event.rank] = event
            case Voted():
                self.vote = event
            case Covered():
                self.covered = event
            case Diagnosed():
                self.diagnoses.append(event)
            case Alarm():
                self.alarms.append(event)
            case Scores():
                self.scores = event
            case Finished():
                self.final_digests[event.role] = event.final_digest
            case Failed():
                self.failure = self.failure or event  # Later failures follow from the first.
            case Ended():
                self.ended = event

    def _apply_mismatch(self, mismatch: Mismatch) -> None:
        detected = self._unmeasured.pop((mismatch.position, mismatch.rank), None)
        for mismatches in (self._open, self.recent):
            if detected and detected in mismatches:
                mismatches.remove(detected)
            mismatches.append(mismatch)

    def _apply_step(self, step: Step) -> None:
        self.last_step = step
        self.steps_mismatched += bool(step.mismatched) and not self.drifted_apart
        self.training_seconds += step.seconds
        self.compared.add(step.compared)
        self.mismatched.add(step.mismatched)
        origin = self._close_mismatches(step.step)
        if self.isolates_errors:
            self.series.add(step, ((each.rank, each.phase, each.layer, each.tensors) for each in step.mismatched))
        else:
            self.series.add(step, origin.cells() if origin else self._corruptions_in(step.step))
        for role, loss in step.losses.items():
            if is_spike(loss, self.losses[role]):
                self.spikes[role].append(step.step)
            self.losses[role].append(loss)
        if step.complete and step.step:
            self.steps = step.step
            self.steps_compared += bool(step.compared)
            self.step_seconds.append(step.seconds)
            self.stepping_seconds += step.seconds
            self.waiting_seconds += step.waiting_seconds
        if step.noise_to_signal is not None:
            noise = math.inf if math.isnan(step.noise_to_signal) else step.noise_to_signal
            self.wcnts = max(self.wcnts or 0.0, noise)
        if step.drift is not None:
            self.last_drift = step
        if self.started.kind == "live" and self.job.mode is Mode.DRIFT and not self.drifted_apart:
            self.drifted_apart = any(tally.phase in (Phase.INIT, Phase.UPDATE) for tally in step.mismatched)

    def _corruptions_in(self, step: int) -> set[Cell]:
        recent = (alarm for alarm in self.alarms[-len(self.job.guard) :] if alarm.step == step)
        return {
            (each.rank, each.phase, layer_of(each.site), 1)
            for each in recent
            if each.rank is not None and each.phase and each.site
        }

    def _close_mismatches(self, step: int) -> Divergence | None:
        if not (due := [mismatch for mismatch in self._open if mismatch.step <= step]):
            return None
        self._open = [mismatch for mismatch in self._open if mismatch.step > step]
        origin = Divergence.of(due)
        self._first = self._first or origin
        for mismatch in due:
            if mismatch.difference and (self.isolates_errors or mismatch.position == origin.mismatch.position):
                self.evidence.add(mismatch.difference)
        return origin

    @property
    def is_script(self) -> bool:
        return any(SCRIPT in joined.environment for ranks in self.ranks.values() for joined in ranks.values())

    @property
    def isolates_errors(self) -> bool:
        """Whether every mismatch is an error of its own, and none the spread of an earlier one."""
        return self.is_live_pair and self.job.mode is Mode.LOCKSTEP

    @property
    def num_ranks(self) -> int:
        return max(self.job.num_ranks, *map(len, self.ranks.values()))

    @property
    def num_layers(self) -> int:
        return max((joined.num_layers for ranks in self.ranks.values() for joined in ranks.values()), default=0)

    @property
    def planned_steps(self) -> int | None:
        """A user's script, whose layers are not known, runs until it ends."""
        return self.job.planned_steps if self.num_layers else self.job.steps

    @property
    def paired(self) -> bool:
        return len(self.started.roles) == 2

    @property
    def is_live_pair(self) -> bool:
        return self.paired and self.started.kind == "live"

    @property
    def usage_problem(self) -> str | None:
        """What a worker found wrong with the job, where the coordinator could not have known."""
        failed = self.failure
        if not failed or failed.failure is not Failure.USAGE:
            return None
        return f"on the {failed.role}: {failed.detail}" if self.is_live_pair else failed.detail

    @property
    def first(self) -> Divergence | None:
        """The first divergence. It is final once all ranks have reported its step."""
        return self._first or (Divergence.of(self._open) if self._open else None)

    def origin_in(self, step: int) -> Divergence | None:
        """The first mismatch of a step that is still under way."""
        mismatches = [mismatch for mismatch in self._open if mismatch.step == step]
        return Divergence.of(mismatches) if mismatches else None

    def mismatched_overall(self) -> Total:
        """Includes the stored mismatches of a step that was cut off before its totals."""
        total = self.mismatched.overall()
        for mismatch in self.recent:
            if self.last_step is None or mismatch.step > self.last_step.step:
                total.add(1, mismatch.difference.elements if mismatch.difference else 0)
        if self.first and not total.tensors:  # A recomputation that differs, within runs that agree.
            total.add(1, 0)
        if self.diagnoses and (difference := self.diagnoses[0].difference):
            total.elements += difference.elements
        return total

    def hosts(self, role: Role) -> str:
        return ", ".join(sorted({joined.host for joined in self.ranks[role].values()})) or (
            f"the {role}" if self.is_live_pair else "this host"
        )

    def rank_pairs(self) -> list[tuple[Joined, Joined]]:
        """The reference's and the suspect's handshake, for each rank that has both."""
        references, suspects = (self.ranks.get(role, {}) for role in Role)
        return [(references[rank], suspects[rank]) for rank in sorted(references.keys() & suspects.keys())]

    def differences(self, between: Callable[[Joined, Joined], Differences]) -> Differences:
        """The facts that some pair of ranks does not share: the reference's value, then the suspect's."""
        found: Differences = {}
        for reference, suspect in self.rank_pairs():
            found = between(reference, suspect) | found
        return found
