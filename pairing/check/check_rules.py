"""The verdicts of `check`, `verify` and `record`."""

from collections.abc import Iterator
from itertools import chain

from pairing.compare.streams import MODULE, SCRIPT
from pairing.store.handshake import Differences
from pairing.text import count
from pairing.verdict.diff_advice import advice_to_diff
from pairing.verdict.judgement import Judgement, Verdict
from pairing.verdict.rules import Rules
from pairing.verdict.warnings import RunWarning, shared_hardware, warnings_about_the_script


class CheckRules(Rules):
    """Its runs share a device and an environment by design."""

    sides = "the runs"

    def judge(self) -> Judgement:
        return self._another_job() or self._on_comparable_runs()

    def _on_comparable_runs(self) -> Judgement:
        return (
            self._divergence()
            or self._flaw()
            or self._too_little_was_tested()
            or self._strict_warning()
            or self._agreement("read the warning below" if any(self.warnings()) else "nothing to fix")
        )

    def _explain_divergence(self) -> tuple[str, str]:
        if diagnoses := self._state.findings.diagnoses:
            cause, source = diagnoses[0].cause, diagnoses[0].source
            if cause.confirmed:
                return cause.detail, cause.fix
            action = f"no cause is confirmed; start from {source or 'the first difference'}"
            return cause.detail if cause.kind == "unknown" else f"perhaps {cause.detail}", action
        if self._state.findings.sides_that_varied:
            return "this run does not repeat itself, so it is not deterministic", "find the cause with `pairing check`"
        action = "if the code is unchanged and passes `pairing check`, pair this node with a healthy one"
        return "the code, its inputs or the hardware has changed", action

    def _strict_warning(self) -> Judgement | None:
        if not (self._state.started.strict and (warnings := warnings_about_the_script(self._state))):
            return None
        reason = f"No tensor differs, but --strict makes the warning {warnings[0].kind} a failure."
        return Judgement(Verdict.DIVERGED, reason, "fix what the warning below names")


class VerifyRules(CheckRules):
    sides, tests_hardware = "the trace and this run", True

    def judge(self) -> Judgement:
        return self._another_job() or self._another_environment() or self._on_comparable_runs()

    def warnings(self) -> Iterator[RunWarning]:
        return chain(shared_hardware(self._state, self.sides), super().warnings())

    def _explain_divergence(self) -> tuple[str, str]:
        (why, action), state = super()._explain_divergence(), self._state
        is_explained = state.findings.sides_that_varied or any(x.cause.confirmed for x in state.findings.diagnoses)
        if state.workload.is_deterministic or is_explained:
            return why, action
        return why, f"{action}; after a change, {advice_to_diff(state, self._environment_differences())}"

    def _environment_differences(self) -> Differences:
        """Trying new code against an old trace is what it is for."""
        found = super()._environment_differences()
        return {name: each for name, each in found.items() if name != SCRIPT and not name.startswith(MODULE)}


class RecordRules(Rules):
    def judge(self) -> Judgement:
        reason = f"Recorded the digests of {count(self._state.training.steps, 'step')}."
        action = "recorded a trace; compare a later run with it by `pairing verify`"
        return self._too_little_was_tested() or Judgement(None, reason, action)
