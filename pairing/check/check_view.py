"""What the outputs show of `check`, `verify` and `record`."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from pairing.report.liveness import Liveness, Present
from pairing.report.panels import Tile
from pairing.report.run_view import RunView
from pairing.report.tiles import step_tiles
from pairing.verdict.judgement import Verdict
from pairing.verdict.warnings import causes_of


class RecordView(RunView):
    title = "recording"


class VerifyView(RunView):
    title = "verification"

    def fields(self) -> dict[str, Any]:
        return {} if causes_of(self.state) else {"cause": None, "causes": []}


class CheckView(VerifyView):
    title, subject = "check", "a script"

    def finding(self, final: Present) -> Present | None:
        if final.is_over or self.judgement.verdict is not Verdict.DIVERGED or not (first := self.state.findings.first):
            return None
        reason = f"The runs first differ at {first}."
        return replace(final, status="diagnosing", reason=reason, action="wait for the verdict")

    def tiles(self, liveness: Liveness, now: Present) -> Iterable[Tile]:
        return step_tiles(self.state)
