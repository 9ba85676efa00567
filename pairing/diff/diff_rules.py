"""The verdict of a diff. It is about software, and accuses no device."""

from collections.abc import Iterator

from pairing.compare.criterion import BUG_RATIO, ROUNDING_RATIO
from pairing.config.comparison import earliest
from pairing.diff.diff_events import DiffState, Doubt, OutOfStep
from pairing.errors import Failure
from pairing.probe.keys import Phase, Role
from pairing.store.events import Failed
from pairing.text import count
from pairing.verdict.judgement import Judgement, Verdict
from pairing.verdict.rules import Rules, length_of
from pairing.verdict.warnings import RunWarning

_STEPS_WHILE_UNCLEAR = 4
"""As a multiple of those that were asked for."""
_MORE_PRECISION = "run both sides in a higher precision, where a real difference stands out"
_BETWEEN_THE_LIMITS = Doubt(
    f"that is between rounding (up to {ROUNDING_RATIO}) and a bug (over {BUG_RATIO})", _MORE_PRECISION
)


def figure(ratio: float) -> str:
    """To two digits."""
    short = f"{ratio:.2g}"
    return f"{float(short):,.0f}" if 10 <= float(short) < 1e9 else short.replace("inf", "∞")


class DiffRules(Rules):
    @property
    def _diff(self) -> DiffState:
        return self._state.part(DiffState)

    def judge(self) -> Judgement:
        return (
            self._another_job()
            or self._beyond_rounding()
            or self._out_of_step()
            or self._too_little_was_tested()
            or self._too_little_was_shared()
            or self._unclear()
            or self._within_rounding()
        )

    def warnings(self) -> Iterator[RunWarning]:
        return iter(())

    @property
    def last_step(self) -> int | None:
        """More steps can settle a site that is unclear by chance."""
        planned, is_open = super().last_step, any(not each.doubt for each in self._diff.unclear)
        if found := self._state.last(OutOfStep):
            return found.step
        if planned and is_open and not self._state.findings.first:
            return earliest(_STEPS_WHILE_UNCLEAR * planned, self._state.job.max_steps)
        return planned

    @property
    def usage_problem(self) -> str | None:
        failed = self._state.failure
        return f"on the {failed.role}: {failed.detail}" if failed and failed.failure is Failure.USAGE else None

    def _who_failed(self, failed: Failed) -> str:
        return f"the {failed.role}'s command"

    def _beyond_rounding(self) -> Judgement | None:
        if not ((first := self._state.findings.first) and (found := first.mismatch.departure)):
            return None
        site, size = first.mismatch.site, f"{figure(found.ratio)} times what rounding explains"
        how = f"is off by {size}" if found.ratio < float("inf") else "differs in a way that no rounding does"
        reason = f"The sides first differ beyond rounding at {first}: {found.tensor} {how}.{self._later_failure()}"
        action = f"the sides compute different things at {site}; compare their lines there"
        if first.mismatch.phase is Phase.INPUT:
            action = "the sides get other inputs; give both the same seed, data and batch size"
        elif not first.mismatch.step:
            action = "the sides start from other weights; give both the same seed or checkpoint"
        elif first.mismatch.phase not in (Phase.FORWARD, Phase.BACKWARD):
            action = f"the sides train {site} differently; compare the lines that compute it"
        return Judgement(Verdict.DIVERGED, reason, action)

    def _out_of_step(self) -> Judgement | None:
        if not (found := next(iter(self._state.all(OutOfStep)), None)):
            return None
        values = ", and ".join(f"{found.values[role]:g} on the {role}" for role in Role)
        reason = f"By step {max(found.step, 1)}, the {found.what} is {values}. Such steps cannot be compared."
        return Judgement(Verdict.NOT_COMPARABLE, reason, f"give both the same {found.what}")

    def _too_little_was_shared(self) -> Judgement | None:
        """A side that alone has more tensors, as eager code has beside compiled code, still computes these."""
        compared = self._state.findings.compared.by(lambda tally: tally.phase)
        weights = compared[Phase.INIT].elements if Phase.INIT in compared else 0
        role, unshared = next(iter(self._diff.unshared_weights.most_common(1)), (None, 0))
        trained = {role for role, sites in self._diff.one_sided.items() for phase, _ in sites if phase is Phase.REDUCED}
        if unshared > weights:
            reason = f"Only {weights / (weights + unshared):.0%} of the {role}'s weights have a partner of that name."
        elif Phase.FORWARD not in compared:
            reason = "The sides have no output of a module in common."
        elif trained and Phase.REDUCED not in compared:
            reason = f"The {min(trained)} has gradients, and none of them has a partner."
        elif (self._diff.resolution or 0) >= 1:
            reason = "Rounding could change a typical tensor by so much that a wrong one would not have been seen."
            return Judgement(Verdict.INCONCLUSIVE, reason, f"this clears nothing; {_MORE_PRECISION}")
        else:
            return None
        return Judgement(Verdict.INCONCLUSIVE, reason, "this clears nothing; give both sides' modules the same names")

    def _unclear(self) -> Judgement | None:
        if not (unclear := self._diff.unclear):
            return None
        site = next((each for each in unclear if each.doubt), unclear[0])
        cause, remedy = site.doubt or _BETWEEN_THE_LIMITS
        reason = (
            f"{count(len(unclear), 'site')} stayed unclear in {length_of(self._state)}. At {site.phase} {site.name}, "
            f"the error is up to {figure(site.worst)} times what rounding explains; {cause}."
        )
        return Judgement(Verdict.INCONCLUSIVE, reason, f"this clears nothing; {remedy}")

    def _within_rounding(self) -> Judgement:
        state, worst = self._state, max(self._diff.sites.values(), key=lambda each: each.worst)
        reason = f"All {state.findings.compared.overall().tensors:,} tensors of {length_of(state)} that both sides have"
        if worst.worst:
            reason += f" are within rounding. The largest error is {figure(worst.worst)} times its allowance,"
            reason += f" at {worst.phase} {worst.name}."
        else:
            reason += " are equal."
        return Judgement(Verdict.WITHIN_ROUNDING, reason, "the two commands compute the same, up to rounding")
