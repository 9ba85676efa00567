"""The verdicts of `check`, `verify` and `record`."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from pairing.attribution.this_host import Miscomputed
from pairing.check.causes import UNKNOWN
from pairing.check.check_events import OddRun, ResumedFrom
from pairing.compare.streams import MODULE, SCRIPT
from pairing.probe.keys import Role
from pairing.store.handshake import Differences
from pairing.store.state import RunState
from pairing.text import count
from pairing.verdict.diff_advice import advice_to_diff
from pairing.verdict.judgement import Judgement, Verdict
from pairing.verdict.rules import Rules, judge_miscomputed
from pairing.verdict.warnings import RunWarning, shared_hardware, warnings_about_the_script


def sighted_ranks(state: RunState) -> tuple[int, ...]:
    odd, first = state.last(OddRun), state.findings.first
    return first.ranks if odd and odd.is_a_sighting and first else ()


class CheckRules(Rules):
    """Its runs share a device and an environment by design."""

    sides = "the runs"

    @property
    def goes_on_record(self) -> bool:
        return bool(self._state.last(Miscomputed))

    def judge(self) -> Judgement:
        return self._another_job() or self._miscomputed() or self._on_comparable_runs()

    def _on_comparable_runs(self) -> Judgement:
        return (
            self._divergence()
            or self._flaw()
            or self._too_little_was_tested()
            or self._strict_warning()
            or self._agreement("read the warning below" if any(self.warnings()) else "nothing to fix")
        )

    def _miscomputed(self) -> Judgement | None:
        found = self._state.last(Miscomputed)
        return judge_miscomputed(self._state, found, f"{self._where_they_differ()}.") if found else None

    def _explain_divergence(self) -> tuple[str, str]:
        if diagnoses := self._state.findings.diagnoses:
            cause, source = diagnoses[0].cause, diagnoses[0].source
            if cause.confirmed:
                return cause.detail, cause.fix
            action = f"start from {source}" if source else cause.fix
            return (
                cause.detail if cause.kind == UNKNOWN else f"perhaps {cause.detail}",
                f"no cause is confirmed; {action}",
            )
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
    sides = "the trace and this run"

    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._resumed, self._odd = state.last(ResumedFrom), state.last(OddRun)
        self.tests_hardware = not self._resumed

    def judge(self) -> Judgement:
        return self._another_job() or self._miscomputed() or self._another_environment() or self._on_comparable_runs()

    @property
    def goes_on_record(self) -> bool:
        if self._state.workload.is_deterministic or super().goes_on_record:
            return True
        return bool(self._odd and self._odd.is_a_sighting) or (
            self.tests_hardware and self.judge().verdict is Verdict.MATCH
        )

    def warnings(self) -> Iterator[RunWarning]:
        return chain(shared_hardware(self._state, self.sides) if self.tests_hardware else (), super().warnings())

    def hosts(self, judgement: Judgement) -> str:
        is_sighted = self._odd and self._odd.is_a_sighting and judgement.verdict is Verdict.DIVERGED
        return self._state.hosts(self._odd.role) if self._odd and is_sighted else super().hosts(judgement)

    def _agreement(self, action: str) -> Judgement:
        judgement = super()._agreement(action)
        if not (resumed := self._resumed):
            return judgement
        where = f"step {resumed.step:,}"
        where += f" and {count(resumed.passes, 'backward pass', 'backward passes')}" if resumed.passes else ""
        return replace(judgement, action=f"the script resumes exactly, after {where}; {action}")

    def _explain_divergence(self) -> tuple[str, str]:
        (why, action), state = super()._explain_divergence(), self._state
        if self._odd:
            return self._explain_the_odd_one(self._odd, why, action)
        is_explained = state.findings.sides_that_varied or any(x.cause.confirmed for x in state.findings.diagnoses)
        if state.workload.is_deterministic or is_explained or self._resumed:
            return why, action
        return why, f"{action}; after a change, {advice_to_diff(state, self._environment_differences())}"

    def _explain_the_odd_one(self, odd: OddRun, why: str, action: str) -> tuple[str, str]:
        state, names = self._state, {Role.REFERENCE: "the recording", Role.SUSPECT: "this run"}
        which, agree = f"{names[odd.role]} is the odd one", "agree" if odd.reruns > 1 else "agrees"
        seen = f"{which}: {count(odd.reruns, 'rerun')} here {agree} with {names[odd.role.peer]}"
        seen += "" if odd.is_a_sighting else ", so it had a one-off fault, or other arguments, files or state"
        seen += f"; {why}" if state.findings.diagnoses else ""
        if odd.is_sudden and not odd.is_a_sighting:
            return seen, f"{which}; {state.findings.diagnoses[0].cause.fix}"
        if not odd.is_a_sighting:
            is_a_script = not (state.workload.is_deterministic or self._resumed)
            return seen, f"{action}; after a change, {advice_to_diff(state, {})}" if is_a_script else action
        ranks = state.handshake.ranks[odd.role]
        devices = "; ".join(f"rank {each}, {ranks[each].device.id}" for each in sighted_ranks(state) if each in ranks)
        return f"{seen}. One odd result convicts nobody", f"{which}; pair its node with a healthy one ({devices})"

    def _environment_differences(self) -> Differences:
        """Trying new code against an old trace is what it is for."""
        found = super()._environment_differences()
        return {name: each for name, each in found.items() if name != SCRIPT and not name.startswith(MODULE)}


class RecordRules(Rules):
    after_a_bad_loss = "to learn whether the data or a device did it, run it again under `pairing verify`"

    def judge(self) -> Judgement:
        reason = f"Recorded the digests of {count(self._state.training.steps, 'step')}."
        action = "recorded a trace; compare a later run with it by `pairing verify`"
        return self._too_little_was_tested() or Judgement(None, reason, action)
