"""What the outputs show of `check`, `verify` and `record`."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal

from pairing.attribution.this_host import Miscomputed
from pairing.check.check_events import LossGap, OddRun
from pairing.check.check_rules import sighted_ranks
from pairing.probe.keys import Role
from pairing.record import Record
from pairing.report.attribution_rows import attribution_result
from pairing.report.liveness import Liveness, Present
from pairing.report.panels import Tile
from pairing.report.run_view import Rows, RunView, Tested
from pairing.report.tiles import step_tiles
from pairing.verdict.judgement import Verdict
from pairing.verdict.warnings import causes_of


class RecordView(RunView):
    title = "recording"


class VerifyResult(Record):
    odd_run: Literal["trace", "new run"] | None = None
    """After a `verify` that differs: the one of the two that its reruns do not agree with."""


class VerifyView(RunView):
    title, result_fields = "verification", VerifyResult

    def fields(self) -> dict[str, Any]:
        fields: dict[str, Any] = {} if causes_of(self.state) else {"cause": None, "causes": []}
        if self.state.last(Miscomputed):
            fields["attribution"] = attribution_result(self.state, self.judgement.culprit)
        if odd := self.state.last(OddRun):
            fields["odd_run"] = self.state.kind.name_of(odd.role)
        return fields

    def answer_rows(self) -> Rows:
        if gap := self.state.last(LossGap):
            ours, theirs = gap.losses[Role.SUSPECT], gap.losses[Role.REFERENCE]
            yield "size", f"the losses differ most at step {gap.step:,}: {ours:.9g} here, and {theirs:.9g} in the trace"

    def about(self) -> object:
        odd, first = self.state.last(OddRun), self.state.findings.first
        is_of_the_trace = odd and odd.role is Role.REFERENCE and not self.state.workload.is_deterministic
        return (first.mismatch.key, first.mismatch.reference_digest) if first and is_of_the_trace else None

    def tested(self) -> Iterable[Tested]:
        """A script's odd result says nothing of the other side, nor of its other ranks."""
        state, odd = self.state, self.state.last(OddRun)
        if not (odd and odd.is_a_sighting):
            return super().tested()
        side = self._side(odd.role, state.hosts(odd.role))
        ranks = tuple(each for each in side.ranks if each.rank in sighted_ranks(state))
        sighted = replace(side, ranks=ranks, sighted=[(each.host, each.device) for each in ranks])
        is_untested = state.workload.is_deterministic and odd.role is Role.REFERENCE  # This node may err every time.
        return [sighted, *(super().tested() if is_untested else ())]


class CheckView(VerifyView):
    title, subject = "check", "a script"

    def finding(self, final: Present) -> Present | None:
        if final.is_over or self.judgement.verdict is not Verdict.DIVERGED or not (first := self.state.findings.first):
            return None
        reason = f"The runs first differ at {first}."
        return replace(final, status="diagnosing", reason=reason, action="wait for the verdict")

    def tiles(self, liveness: Liveness, now: Present) -> Iterable[Tile]:
        return step_tiles(self.state)
