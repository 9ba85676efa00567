"""Takes guarded steps. An alarm leads to replays, and only a replay that differs accuses anyone."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from pairing.compare.mismatch import Divergence, Mismatch, first_divergence
from pairing.compare.replay import Attempt, Replay
from pairing.guards.alarms import Alarm, Answer
from pairing.guards.anomalies import GradientScaling, GradientSpike, LossSpike, ResidualGain, UpdateMonitor
from pairing.guards.guard import Guard, Guardable
from pairing.guards.redundancy import Abft, QkRecompute
from pairing.guards.replays import Replays, Seen
from pairing.probe.collectives import Group
from pairing.probe.keys import Probe
from pairing.probe.loop import Gradients, Stepper, Totals
from pairing.probe.prober import Prober
from pairing.probe.tap import Chain, Tap, Tensors

GUARDS: dict[str, type[Guard]] = {
    guard.name: guard
    for guard in (QkRecompute, ResidualGain, GradientScaling, GradientSpike, UpdateMonitor, LossSpike, Abft)
}
MAX_ATTEMPTS = 4


class _PromptProber(Prober):
    """A tensor may be written to as soon as it has been probed, as by an all-reduce."""

    def together(self, tensors: Tensors) -> Tensors:
        tensors = super().together(tensors)
        self._digests.launch()
        return tensors


@dataclass
class StepAttempt:
    step: int
    hardware: Tap
    guards: Sequence[Guard]
    probes: list[Probe] = field(default_factory=list)
    gradients: Gradients = field(init=False)
    totals: Totals = field(init=False)
    seen: Seen = field(init=False)

    def __post_init__(self) -> None:
        self.prober = _PromptProber(self.probes.extend)
        self.tap = Chain(self.hardware, *self.guards, self.prober)


class GuardedStepper(Stepper[Any]):
    """Every rank of a run takes the same path through this, since each decision is made on gathered values."""

    max_replays = MAX_ATTEMPTS - 1

    def __init__(
        self, guards: Sequence[Guard], running: Sequence[Guard] | None = None, snapshot_every: int = 1
    ) -> None:
        """With `running`, this rank runs only those of the `guards`, and the other ranks run the rest."""
        self.alarms: list[Alarm] = []
        """Those of the latest step."""
        self.guards = {guard.name: guard for guard in guards}
        self._running = guards if running is None else running
        self._snapshot_every = snapshot_every if any(guard.looks_back for guard in guards) else 0
        self._snapshots: dict[int, Any] = {}
        """By the step that each was taken before. There are two only until the newer one's step stands."""
        self._earlier: list[Probe] = []
        """Of the steps since the older one."""
        self._kept: StepAttempt | None = None

    @property
    def oldest_step(self) -> int | None:
        """That a replay can go back to."""
        return min(self._snapshots, default=None)

    def compute(self, trainer: Guardable, step: int, tap: Tap) -> Gradients:
        attempt = self.begin(trainer, step, tap)
        attempt.gradients = trainer.compute(step, attempt.tap)
        return self.settle(trainer, attempt).gradients

    def begin(self, trainer: Guardable, step: int, tap: Tap) -> StepAttempt:
        """The caller computes its gradients, through its `tap`."""
        for guard in self._running:
            guard.begin(trainer, step)
        return StepAttempt(step, tap, self._running)

    def settle(self, trainer: Guardable, first: StepAttempt) -> StepAttempt:
        """Checks a first attempt, and returns the attempt that is to stand."""
        if self._check(trainer, first):
            self._forget_snapshots()
        if not first.seen.alarms and any(guard.checks_updates for guard in self.guards.values()):
            self._update(trainer, first)
        self._kept, self.alarms = first, []
        if first.seen.alarms:
            self._kept, replays = self._replay(trainer, first)
            self.alarms = self._alarms_after(replays)
        return self._kept

    def apply(self, trainer: Guardable, step: int, gradients: Gradients, tap: Tap) -> None:
        kept, self._kept = self._kept, None
        assert kept
        if any(alarm.batch_skipped for alarm in self.alarms):
            self._forget_snapshots()
        else:
            if not kept.seen.is_applied:
                self._update(trainer, kept)
            if step in self._snapshots:
                self._snapshots, self._earlier = {step: self._snapshots[step]}, []
            self._earlier += kept.probes if self._snapshots else ()
        for guard in self._running:
            guard.accept()

    def memory(self) -> str:
        """What the guards have learned, as JSON. Snapshots are no part of it."""
        return json.dumps({guard.name: guard.memory() for guard in self._running})

    def recall(self, memory: str) -> None:
        self._forget_snapshots()
        stored = json.loads(memory)
        for guard in (each for each in self._running if each.name in stored):
            guard.recall(stored[guard.name])

    def _forget_snapshots(self) -> None:
        self._snapshots, self._earlier = {}, []

    def _check(self, trainer: Guardable, attempt: StepAttempt) -> bool:
        """Returns whether the trainer was changed on any rank."""
        step, totals = attempt.step, trainer.totals(attempt.gradients)
        raised = [guard for guard in self._running if guard.after_compute(trainer, step, attempt.gradients, totals)]
        attempt.prober.resolve(step)
        flags = not math.isfinite(totals.loss), not math.isfinite(totals.norm), trainer.was_changed
        alarms, (lost_loss, lost_norm, was_changed) = self._agree(trainer, attempt, raised, *flags)
        is_grave = lost_loss or any(self.guards[name].skips or self.guards[name].is_proof for name in alarms)
        is_overflow = trainer.drops_overflows and lost_norm and not is_grave
        attempt.totals, attempt.seen = totals, Seen(alarms, not (lost_loss or lost_norm), is_overflow)
        return was_changed

    def _update(self, trainer: Guardable, attempt: StepAttempt) -> None:
        step, oldest = attempt.step, self.oldest_step
        if (
            self._snapshot_every
            and step not in self._snapshots
            and step - (oldest or -math.inf) >= self._snapshot_every
        ):
            self._snapshots[step] = trainer.snapshot()
        probing = [attempt.prober] if self._snapshot_every else []
        trainer.apply(step, attempt.gradients, Chain(attempt.hardware, *probing))
        attempt.prober.resolve(step)
        attempt.seen = attempt.seen._replace(is_applied=True)
        if any(guard.checks_updates for guard in self.guards.values()):
            raised = [guard for guard in self._running if guard.after_apply(trainer, step)]
            attempt.seen = attempt.seen._replace(alarms=attempt.seen.alarms | self._agree(trainer, attempt, raised)[0])

    def _agree(
        self, trainer: Guardable, attempt: StepAttempt, raised: list[Guard], *flags: bool
    ) -> tuple[dict[str, list[int]], list[bool]]:
        """The ranks on which each guard raised the alarm, and whether each further flag is set on any."""
        mine = [*(guard in raised for guard in self.guards.values()), *flags]
        columns = trainer.group.gather_integers(mine, attempt.gradients.loss.device).T.tolist()
        ranks = [[rank for rank, is_set in enumerate(column) if is_set] for column in columns]
        alarms = {name: each for name, each in zip(self.guards, ranks, strict=False) if each}
        return alarms, list(map(bool, ranks[len(self.guards) :]))

    def _replay(self, trainer: Guardable, first: StepAttempt) -> tuple[StepAttempt, Replays]:
        """First this step alone. If the alarm stays, an earlier update may have been wrong."""
        first.gradients.shards.clear()  # Or each replay would need room for its own beside them.
        if not first.seen.is_applied:
            kept, replays = self._repeat(trainer, first, since=None)
            is_proof = all(self.guards[name].is_proof for name in first.seen.alarms)
            if not (self._snapshots and first.seen.is_alarming and replays.alarm_always_came) or is_proof:
                return kept, replays
            del kept
        looked_back = self._look_back(trainer, first)
        self._forget_snapshots()
        return looked_back

    def _look_back(self, trainer: Guardable, first: StepAttempt) -> tuple[StepAttempt, Replays]:
        since = min(self._snapshots)
        self._snapshots = {since: self._snapshots[since]}
        return self._repeat(trainer, first, since)

    def _repeat(self, trainer: Guardable, first: StepAttempt, since: int | None) -> tuple[StepAttempt, Replays]:
        ranks, replays, latest = trainer.group, Replays(first.step, since, first.seen), first

        def compute_again() -> Attempt:
            nonlocal latest
            latest.gradients.shards.clear()
            latest, probes = self._compute_again(trainer, first, replays)
            return {ranks.rank: probes}

        def is_enough(replay: Replay) -> bool:
            checksum = sum(ranks.gather_objects(replay.checksums[-1], device := first.gradients.loss.device))
            departure = first_among(ranks, device, replay.differences[-1])
            replays.later.append(latest.seen._replace(departure=departure, checksum=checksum))
            return self._is_enough(replays)

        probes = [*(self._earlier if since else ()), *first.probes]
        Replay({ranks.rank: probes}).run(compute_again, self.max_replays, until=is_enough)
        return latest, replays

    def _compute_again(
        self, trainer: Guardable, first: StepAttempt, replays: Replays
    ) -> tuple[StepAttempt, list[Probe]]:
        """As far as the first attempt went. With the probes of every step that was computed."""
        probes: list[Probe] = []
        if replays.since:
            trainer.restore(self._snapshots[replays.since])
        for step in range(replays.since or first.step, first.step + 1):
            attempt = self.begin(trainer, step, first.hardware)
            attempt.gradients = trainer.compute(step, attempt.tap)
            self._check(trainer, attempt)
            if step < first.step or first.seen.is_applied:
                self._update(trainer, attempt)
            probes += attempt.probes
        return attempt, probes

    def _is_enough(self, replays: Replays) -> bool:
        return replays.last_occurred_twice

    def _answer(self, replays: Replays, guard: Guard) -> Answer:
        """For a step that is deterministic by construction."""
        if not replays.last_occurred_twice:
            return Answer(outcome="unresolved", detail=f"no result occurred twice in {MAX_ATTEMPTS} attempts")
        if replays.last.departure:
            return Answer.at(replays.last.departure)
        return answer_on_equal_bits(replays, guard)

    def _alarms_after(self, replays: Replays) -> list[Alarm]:
        last, alarms = replays.last, []
        is_harmful = not last.is_finite or any(self.guards[name].skips for name in last.alarms)
        skips = last.is_alarming and is_harmful and not last.is_applied
        for name in replays.first.alarms:
            answer = self._answer(replays, self.guards[name])
            outcome = "skipped" if skips and answer.outcome == "repeated" else answer.outcome
            facts = vars(answer) | {"outcome": outcome, "batch_skipped": skips}
            alarms.append(Alarm(step=replays.step, guard=name, **facts))
        return alarms


def answer_on_equal_bits(replays: Replays, guard: Guard) -> Answer:
    if guard.name not in replays.last.alarms:
        ranks = replays.first.alarms[guard.name]
        detail = "the check itself gave another result on equal values"
        return Answer(outcome="corruption", rank=ranks[0] if len(ranks) == 1 else None, detail=detail)
    if guard.is_proof:
        return Answer(outcome="unresolved", detail="the check failed each time, which no data can cause")
    return Answer(outcome="repeated")


def first_among(ranks: Group, device: torch.device, mine: list[Mismatch]) -> Divergence | None:
    """The first divergence of a whole group, from each rank's own."""
    return first_divergence(each for listed in ranks.gather_objects(mine[:1], device) for each in listed)
