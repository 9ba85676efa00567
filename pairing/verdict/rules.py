"""The rules that every kind of run shares. Each kind lists them, with its own, in its order of precedence."""

import math
from collections.abc import Iterator
from itertools import takewhile
from typing import ClassVar, get_args

from pairing.attribution.attributions import BeyondRounding
from pairing.attribution.this_host import Miscomputed
from pairing.compare.criterion import CRITERIA
from pairing.compare.mismatch import Mismatch
from pairing.config.comparison import Allowable
from pairing.errors import Failure
from pairing.probe.keys import Role
from pairing.store.diagnoses import Untrained
from pairing.store.events import Failed
from pairing.store.handshake import Differences, in_environment, in_job, listed, share_a_device
from pairing.store.state import RunState
from pairing.text import count
from pairing.verdict.diff_advice import advice_to_diff
from pairing.verdict.judgement import Judgement, Verdict, culprit_of
from pairing.verdict.warnings import (
    RunWarning,
    advice_on_a_lone_crash,
    deciding_flaws,
    faults_that_never_struck,
    warnings_about_the_script,
)

MAKE_ROOM = "give the run a folder that it can write to, with room to spare, and run it again"
TRY_THE_REPRODUCER = "this host or its software computes wrongly; run the reproducer on another node to learn which"
_FOLLOWS_FROM = {"OMP_NUM_THREADS": "threads", "MKL_NUM_THREADS": "threads", "ATEN_CPU_CAPABILITY": "CPU capability"}


def judge(state: RunState) -> Judgement:
    return rules_of(state).judge()


def rules_of(state: RunState) -> "Rules":
    rules: Rules = state.kind.rules(state)
    return rules


def sentence(clause: str) -> str:
    """An operator's name keeps its case."""
    return f"{clause}." if clause.startswith("aten.") else f"{clause[0].upper()}{clause[1:]}."


def length_of(state: RunState) -> str:
    steps, passes = state.findings.steps_compared, state.training.num_passes
    return count(passes, "backward pass", "backward passes") if passes and not steps else count(steps, "step")


def beyond_rounding(state: RunState, node: int | None = None) -> Judgement | None:
    """A library's bug would look the same as a defect, so nobody is accused."""
    if not (found := next((each for each in state.all(BeyondRounding) if each.node == node), None)):
        return None
    operator, wrong = found.operator, count(found.elements, "element")
    where = f" at {operator.source}" if operator.source else ""
    reason = (
        f"No digest differs, but on rank {operator.rank}, {operator.name}{where} is far from its float64 result in "
    )
    reason += f"{wrong}, and is so again on the same inputs. Nobody is accused."
    return Judgement(Verdict.DIVERGED, reason, "this host or its software computes wrongly; pair it with another node")


def judge_miscomputed(state: RunState, found: Miscomputed, how_it_showed: str) -> Judgement:
    reason = f"{how_it_showed} {sentence(found.detail)}"
    if culprit := culprit_of(state, found.convicted, found.attribution):
        return Judgement(Verdict.FAULTY, reason, "take it out of service", culprit)
    return Judgement(Verdict.DIVERGED, f"{reason} Nobody is accused.", TRY_THE_REPRODUCER)


class Rules:
    sides: ClassVar[str] = "the sides"
    after_a_bad_loss: ClassVar[str] = "check the data, or lower the learning rate"
    tests_hardware = False
    """Otherwise it is of software, or compares nothing."""

    def __init__(self, state: RunState) -> None:
        self._state = state

    def judge(self) -> Judgement:
        """The first rule that applies."""
        raise NotImplementedError

    @property
    def goes_on_record(self) -> bool:
        """Whether it says anything of its devices. A flaw of a script is about its software."""
        return self.tests_hardware and not deciding_flaws(self._state)

    def hosts(self, judgement: Judgement) -> str:
        """Those that a verdict is about."""
        return self._state.hosts(self._state.kind.roles[-1])

    def warnings(self) -> Iterator[RunWarning]:
        for replay in self._state.findings.replays:
            if replay.failure:
                yield RunWarning("side-failed", f"the {replay.role}'s rerun {replay.failure}")
        yield from warnings_about_the_script(self._state)
        yield from faults_that_never_struck(self._state)

    @property
    def last_step(self) -> int | None:
        """By what is known so far."""
        return self._state.workload.planned_steps

    @property
    def usage_problem(self) -> str | None:
        """What a worker found wrong with the job, where the coordinator could not have known."""
        failed = self._state.failure
        return failed.detail if failed and failed.failure is Failure.USAGE else None

    @property
    def output(self) -> str:
        """The end of what a failed command printed."""
        return self._state.failure.output if self._state.failure else ""

    def _who_failed(self, failed: Failed) -> str:
        return "the command"

    def _describe(self, failed: Failed) -> str:
        return f"{self._who_failed(failed)} {failed.detail.rstrip('.')}"

    def _environment_differences(self) -> Differences:
        """Those that `--vary` does not excuse."""
        vary, found = self._state.started.vary, self._state.handshake.differences(in_environment)
        return {name: each for name, each in found.items() if name not in (*vary, *map(_FOLLOWS_FROM.get, vary))}

    def _another_job(self) -> Judgement | None:
        if not (differences := self._state.handshake.differences(in_job)):
            return None
        reason = f"{self.sides.capitalize()} differ in {listed(differences)}."
        action = f"give both the same {', '.join(differences)}"
        if differences.keys() == {"digest algorithm"}:  # Only the kind of device differs, and not the job.
            action += f"; or, {advice_to_diff(self._state, self._environment_differences())}"
        return Judgement(Verdict.NOT_COMPARABLE, reason, action)

    def _another_environment(self) -> Judgement | None:
        differences, first = self._environment_differences(), self._state.findings.first
        if not (first and first.mismatch.step <= 1 and differences) or self._state.findings.sides_that_varied:
            return None
        reason = f"Bits differ from {first}, and {self.sides} differ in {listed(differences)}."
        action = f"give both the same {', '.join(differences)}; or, {advice_to_diff(self._state, differences)}"
        return Judgement(Verdict.NOT_COMPARABLE, reason, action)

    def _divergence(self) -> Judgement | None:
        state, first = self._state, self._state.findings.first
        if not (where := self._where_they_differ()):
            return None
        why, action = self._explain_divergence()
        if state.ended and state.ended.is_unwritten:  # No advice follows from tests that could not be finished.
            why, action = "nobody is accused", MAKE_ROOM
        aside = f" (they also differ in {listed(found)})" if (found := self._environment_differences()) else ""
        reason = f"{where}; {why}{aside}.{self._later_failure()}"
        if first and first.mismatch.is_saved and not any(each.cause.confirmed for each in state.findings.diagnoses):
            reason += " If that file may differ, pass --allow files-differ."
        return Judgement(Verdict.DIVERGED, reason, action)

    def _where_they_differ(self) -> str | None:
        state, findings, finals = self._state, self._state.findings, self._state.training.final_digests
        if first := findings.first:
            return f"{self.sides.capitalize()} first differ at {first}{self._how_it_differs(first.mismatch)}"
        if counted := findings.mismatched.overall().tensors:
            return f"The totals of {self.sides} count {counted:,} mismatched"
        if self._was_investigated():
            return "A mismatch was investigated"
        # A script's final digest covers a model that one side alone has evaluated.
        if len(set(finals.values())) > 1 and CRITERIA[state.job.mode].is_exact and not findings.unmatched:
            return f"The final parameters of {self.sides} differ"
        return None

    def _was_investigated(self) -> bool:
        return bool(self._state.findings.replays)

    def _explain_divergence(self) -> tuple[str, str]:
        """With what to do next."""
        raise NotImplementedError

    def _how_it_differs(self, mismatch: Mismatch) -> str:
        if mismatch.only_on:
            return f", which only the {self._state.kind.name_of(mismatch.only_on)} has"
        if mismatch.desynchronized:
            return ", where their probes or shapes differ"
        return ", where the reference's tensor did not arrive with its digest" if mismatch.fetch_failed else ""

    def _later_failure(self) -> str:
        if (ended := self._state.ended) and ended.is_unwritten:
            return f" Then the run was cut short: {ended.cut_short}."
        return f" Then {self._describe(failed)}." if (failed := self._state.failure) else ""

    def _flaw(self) -> Judgement | None:
        if not (flaws := deciding_flaws(self._state)):
            return None
        cause = flaws[0].cause
        intended = f" If that is intended, pass --allow {cause.kind}." if cause.kind in get_args(Allowable) else ""
        return Judgement(Verdict.DIVERGED, sentence(cause.detail) + intended, cause.fix)

    def _too_little_was_tested(self) -> Judgement | None:
        return self._loss_not_finite() or self._failed_or_cut_short() or self._too_little_training()

    def _loss_not_finite(self) -> Judgement | None:
        state, losses = self._state, self._state.training.losses[Role.REFERENCE]
        if not (num_last := len(list(takewhile(lambda loss: not math.isfinite(loss), reversed(losses))))):
            return None
        whose = f"{state.kind.name_of(Role.REFERENCE)}'s " if state.compares else ""
        reason = f"The {whose}loss is not finite at step {len(losses) + 1 - num_last}, nor after it."
        reason += "".join(f" {sentence(each.detail)}" for each in state.all(Untrained)[:1])
        return Judgement(Verdict.WORKLOAD_FAILED, reason, self.after_a_bad_loss)

    def _failed_or_cut_short(self) -> Judgement | None:
        state, action = self._state, "let a run reach its end"
        if failed := state.failure:
            reason = sentence(self._describe(failed))
            advice = advice_on_a_lone_crash(failed) if self.tests_hardware else None
            if failed.failure is Failure.WORKLOAD:
                return Judgement(Verdict.WORKLOAD_FAILED, reason, advice or "read its log, fix the job and run again")
            action = advice or action
        elif state.ended is None:
            reason = f"The run has not ended, or its coordinator was killed; {state.training.steps:,} steps are done."
        elif state.ended.cut_short:
            reason = f"The run was cut short after {count(state.training.steps, 'step')}: {state.ended.cut_short}."
            action = MAKE_ROOM if state.ended.is_unwritten else action
        elif state.compares and not state.findings.compared.overall().tensors:
            reason = "Nothing was compared: no torch module or optimizer ran in a Python process that could be watched."
        else:
            return None
        return Judgement(Verdict.INCONCLUSIVE, reason, f"this clears nothing; {action}")

    def _too_little_training(self) -> Judgement | None:
        shortfall = None if self._state.started.may_end_early else self._state.workload.shortfall()
        untrained = [each.detail for each in self._state.all(Untrained)[:1]]
        if not (clauses := [shortfall, *untrained] if shortfall else untrained):
            return None
        action = "why it does not train" if untrained else "why it ended, or ask for less: --max-steps is only a cap"
        reason = " ".join(map(sentence, clauses))
        return Judgement(Verdict.INCONCLUSIVE, reason, f"this clears nothing; find out {action}")

    @property
    def is_on_one_device(self) -> bool:
        return self.tests_hardware and any(share_a_device(*pair) for pair in self._state.handshake.rank_pairs())

    def _agreement(self, action: str) -> Judgement:
        state, steps = self._state, self._state.findings.steps_compared
        tensors = state.findings.compared.overall().tensors
        reason = f"No fault seen: all {tensors:,} tensors of {length_of(state)} agree bit for bit"
        if steps > 3 and self.tests_hardware:  # The rule of three.
            rate = "rate of faults that strike one side alone" if self.is_on_one_device else "fault rate"
            reason += f", which bounds the {rate} at {3 / steps:.2g} a step with 95% confidence"
        limits = []
        if shortfall := state.workload.shortfall():
            reason += f", but {shortfall}"
            limits.append(shortfall)
        if self.is_on_one_device:
            limits.append("both ran on the same device, so a fault that repeats there cannot show")
        seen = f"no fault seen, but {', and '.join(limits)}" if limits else "no fault seen"
        reason += f". The rounds covered {covered}" if (covered := state.workload.rounds_covered()) else ""
        return Judgement(Verdict.MATCH, f"{reason}.", f"{seen}; {action}")
