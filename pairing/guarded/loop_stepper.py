"""Takes a user's steps under guard, and gathers the evidence that an alarm in such a step needs."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

from pairing.guarded import answers
from pairing.guarded.copies import Buffers, Snapshot
from pairing.guarded.kernel_tests import KernelTests, Tested
from pairing.guarded.odd_values import OddValues
from pairing.guarded.options import GuardOptions
from pairing.guarded.parallelism import unequal_replica
from pairing.guarded.private_generators import PrivateGenerators
from pairing.guarded.user_loop import UserLoop
from pairing.guards.alarms import Alarm, Answer
from pairing.guards.guard import Guard, Guardable
from pairing.guards.replays import Replays
from pairing.guards.stepper import GUARDS, GuardedStepper, StepAttempt
from pairing.patching import with_attribute
from pairing.probe.keys import Probe
from pairing.probe.tap import Tap
from pairing.record import Event


class LoopStepper(GuardedStepper):
    max_replays = answers.MAX_REPLAYS

    def __init__(self, loop: UserLoop, options: GuardOptions, folder: Path) -> None:
        super().__init__([GUARDS[name]() for name in options.guards], snapshot_every=options.snapshot_every)
        self.findings: list[Event] = []
        """What attribution has found that is not yet stored."""
        self._loop, self._folder, self._kernels = loop, folder, KernelTests(loop.group, loop.device)
        self._tested: Tested | None = None
        self._doubt: str | None = None
        self._change: str | None = None
        """Why a look back that ended the alarm was undone."""

    def _replay(self, trainer: Guardable, first: StepAttempt) -> tuple[StepAttempt, Replays]:
        loop, passes = self._loop, self._loop.records[first.step].passes
        generators = PrivateGenerators([loop.model, *(each.code for each in passes), *(each.batch for each in passes)])
        self._kernels.begin()
        self._change = None
        kept, replays = super()._replay(trainer, first)
        if kind := generators.drawn_from():
            doubt = f"the step draws from a {kind} of its own, which a replay cannot put back"
        elif not all(each.is_intact for each in passes):
            doubt = "the step writes to its batch, so a replay has other inputs"
        else:
            doubt = "the attempts ran different operators" if len(loop.records[first.step].graphs) > 1 else ""
        self._doubt = next(filter(None, loop.of_all_ranks(doubt)), None)
        self._tested, is_new = self._kernels.test(first.step, self._folder)
        if self._tested and is_new:
            self.findings += filter(None, (self._tested.attribution, self._tested.miscomputed))
        return kept, replays

    def _look_back(self, trainer: Guardable, first: StepAttempt) -> tuple[StepAttempt, Replays]:
        """It leaves no trace unless it ends the alarm, since those steps may not repeat.

        Nor if it may have ended it by undoing what the job did between them, unless that left nothing to go on with.
        """
        loop = self._loop
        is_finite = first.seen.is_finite or self._snapshots[min(self._snapshots)].is_finite()
        present = Snapshot(loop.optimizer, loop.scaler, Buffers(loop.model))
        self._began_finite, is_usable = map(all, zip(*loop.of_all_ranks((is_finite, present.is_finite())), strict=True))
        kept, replays = super()._look_back(trainer, first)
        if is_usable and not replays.last.is_alarming:
            self._change = answers.change_between_steps(replays)
        if replays.all_agree or not (replays.last.is_alarming or self._change):
            return kept, replays
        trainer.restore(present)
        if first.seen.is_applied:
            return first, replays
        kept.gradients.shards.clear()
        return self._repeat(trainer, first, since=None)

    def _compute_again(
        self, trainer: Guardable, first: StepAttempt, replays: Replays
    ) -> tuple[StepAttempt, list[Probe]]:
        """A NaN looks the same wherever it began, so a replay that may give one has all of its calls repeated."""
        is_the_first = not replays.later
        is_thorough = not is_the_first or not (first.seen.is_finite or replays.since)
        checking = self._kernels.checking("all" if is_thorough else "first", in_float64=is_the_first)
        self._odd_values = OddValues(first.step)
        with (
            nullcontext() if first.seen.is_overflow and is_the_first else checking,
            with_attribute(self._loop, "observer", self._odd_values),
        ):
            return super()._compute_again(trainer, first, replays)

    def _is_enough(self, replays: Replays) -> bool:
        return answers.is_enough(replays, has_a_check_failed=bool(self._kernels.failed))

    def _answer(self, replays: Replays, guard: Guard) -> Answer:
        if self._change:
            return Answer(outcome="unresolved", detail=f"{self._change}; the job goes on from its own weights")
        return answers.answer(replays, guard, self._tested, self._doubt, self._loop.group.size)

    def _alarms_after(self, replays: Replays) -> list[Alarm]:
        if replays.first.is_overflow and replays.last.is_overflow:
            return []
        alarms = super()._alarms_after(replays)
        if replays.first.is_overflow and not alarms[0].batch_skipped:
            # In a step that varies, a gradient near the limit overflows only now and then.
            return [each for each in alarms if each.outcome == "corruption" or each.operator or replays.odd_first]
        if not (repeated := [each for each in alarms if each.outcome in ("repeated", "skipped")]):
            return alarms
        facts = self._what_stands_out(replays, is_skipped=repeated[0].batch_skipped)
        return [each.model_copy(update=facts) if each in repeated else each for each in alarms]

    def _what_stands_out(self, replays: Replays, *, is_skipped: bool) -> dict[str, Any]:
        """One more attempt, if its gradients are not wanted, finds the layer."""
        loop, values = self._loop, self._odd_values
        if is_skipped and not replays.last.is_finite:
            with with_attribute(loop, "observer", values := OddValues(replays.step)), values.at_every_layer(loop):
                loop.compute(replays.step, Tap())
        facts = values.facts(loop, is_of_the_loss="loss-spike" in replays.last.alarms)
        if facts.get("not_finite") and "batch_rank" not in facts and not (replays.since and self._began_finite):
            return facts | {"outcome": "unresolved", "detail": "the update that made it so cannot be computed again"}
        if name := unequal_replica(loop.model, loop.of_all_ranks):
            return facts | {
                "outcome": "unresolved",
                "detail": f"the ranks' copies of {name} differ, which no data can cause",
            }
        return facts
