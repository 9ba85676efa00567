"""The verdict on a user's job under guard. A quiet one has none, since the guards see only gross errors."""

from collections.abc import Container
from typing import Literal

from pairing.attribution.attributions import attributions_of
from pairing.attribution.this_host import Miscomputed
from pairing.guards.alarms import Alarm
from pairing.probe.keys import Role
from pairing.record import Fact
from pairing.text import count, name_hosts
from pairing.verdict.judgement import Judgement, Verdict
from pairing.verdict.rules import Rules, judge_miscomputed, sentence


class GuardsChosen(Fact):
    event: Literal["guards-chosen"] = "guards-chosen"
    guards: tuple[str, ...]


class GuardedRules(Rules):
    tests_hardware = True

    def judge(self) -> Judgement:
        return self.miscomputed() or self.corruption() or self._unresolved() or self._cut_short() or self._quiet()

    def hosts(self, judgement: Judgement) -> str:
        ranks = self._state.handshake.ranks[Role.SUSPECT]
        named = list(map(self.rank_of, self._state.all(Miscomputed)))
        named += [each.rank for each in self._state.all(Alarm) if each.rank is not None]
        if judgement.culprit or named:
            return (judgement.culprit and judgement.culprit.host) or ranks[named[0]].host
        return name_hosts(sorted(each.host for each in ranks.values()))

    def rank_of(self, found: Miscomputed) -> int:
        return attributions_of(self._state).all[found.attribution - 1].mismatch.rank

    def miscomputed(self, ranks: Container[int] | None = None) -> Judgement | None:
        """A conviction comes first."""
        listed = [each for each in self._state.all(Miscomputed) if ranks is None or self.rank_of(each) in ranks]
        if not (found := min(listed, key=lambda each: not each.convicted, default=None)):
            return None
        at = attributions_of(self._state).all[found.attribution - 1].mismatch
        showed = f"After an alarm in step {at.step:,}, {at.site} failed a check on rank {at.rank}."
        return judge_miscomputed(self._state, found, showed)

    def corruption(self, ranks: Container[int] | None = None) -> Judgement | None:
        """Replays alone convict nobody, since a rare branch of the script could do the same."""
        found = [x for x in self._state.all(Alarm) if x.outcome == "corruption" and (ranks is None or x.rank in ranks)]
        if not found:
            return None
        first, steps = found[0], count(len({each.step for each in found}), "step")
        where = f" on rank {first.rank}" if first.rank is not None else ""
        reason = f"In {steps}, a first attempt gave a result that no replay gave, first in step {first.step:,}{where}. "
        reason += "A replay took its place. No operator was shown to err again, so nobody is convicted."
        return Judgement(Verdict.DIVERGED, reason, "pair this node with a healthy one")

    def _unresolved(self) -> Judgement | None:
        if not (alarm := next((each for each in self._state.all(Alarm) if each.outcome == "unresolved"), None)):
            return None
        reason = f"{alarm.guard} raised an alarm in step {alarm.step:,} that is unresolved. {sentence(alarm.detail)}"
        return Judgement(Verdict.INCONCLUSIVE, reason, "nobody is accused; `pairing check` finds why a step varies")

    def _cut_short(self) -> Judgement | None:
        return self._failed_or_cut_short() if self._state.ended and self._state.ended.cut_short else None

    def _quiet(self) -> Judgement:
        steps = count(len(self._state.training.step_seconds), "step")
        seen, action = f"No alarm in {steps}.", "no fault seen"
        if alarms := self._state.all(Alarm):
            alarmed = len({each.step for each in alarms})
            seen = f"In {alarmed:,} of {steps} an alarm repeated, so it was the data or the optimizer."
        if skipped := len({each.step for each in alarms if each.batch_skipped}):
            action += f", but {count(skipped, 'batch was', 'batches were')} skipped; look at the data"
        reason = f"{seen} The guards see only gross errors, so this is no proof of health."
        return Judgement(None, reason, action, status="guarded")
