"""The verdict on a watch. A quiet one has none: it only ever saw a sample, so it is never a `match`."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from pairing.process import describe_exit
from pairing.sampling.routes import Route
from pairing.store.state import RunState
from pairing.text import count, name_hosts
from pairing.verdict.judgement import Judgement, Verdict, culprit_of
from pairing.verdict.rules import TRY_THE_REPRODUCER, Rules, sentence
from pairing.watch.job.channel import Check
from pairing.watch.watch_events import Acted, Concluded, Deferred, Hit, JobEnded, NodeChecked, WatchBegan, WatchState

_WHAT_FAILED = {
    Route.REPEAT: "gave another result when it was computed again",
    Route.SHUFFLE: "gave other values when its rows were shifted",
    Route.FLOAT64: "was further from float64 than rounding explains",
    Route.WITHOUT_NANS: "was given NaNs, and so was tried on other values",
}
_NEVER_TESTED = "a check failed, and no test followed; pair this node with a healthy one"
_WHY_UNREACHED = "where no Python process took three training steps with torch, or none kept Pairing's PYTHONPATH"


class Suspicion(NamedTuple):
    hit: Hit
    concluded: Concluded | None

    @property
    def outcome(self) -> str:
        return self.concluded.outcome if self.concluded else "untested"

    def describe(self) -> str:
        hit = self.hit
        what = f"{hit.site} {_WHAT_FAILED[hit.route]}" if hit.route else f"the {hit.check} check failed on {hit.site}"
        where = name_hosts(hit.tied) if hit.tied else f"{hit.host}, rank {hit.rank}"
        return f"in step {hit.step:,}, on {where}, {what}" + (f" at {hit.source}" if hit.source else "")


def suspicions_of(state: RunState) -> list[Suspicion]:
    concluded = {each.hit: each for each in state.all(Concluded)}
    return [Suspicion(hit, concluded.get(hit.number)) for hit in state.all(Hit)]


def num_checks(state: RunState) -> int:
    return sum(state.part(WatchState).work.runs.values())


class WatchRules(Rules):
    tests_hardware = True

    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._watch, self._suspicions = state.part(WatchState), suspicions_of(state)
        self._leaves_the_job_running = any(each.on_fault == "continue" for each in state.all(WatchBegan)[-1:])

    def judge(self) -> Judgement:
        decided = self._first("faulty") or self._first("diverged")
        return decided or self._open_suspicion() or self._unrecorded_hits() or self._gap() or self._quiet()

    def hosts(self, judgement: Judgement) -> str:
        if judgement.culprit:
            return judgement.culprit.hosts[0]
        if (gravest := self.gravest()) and (judgement.verdict or judgement.status == "suspicious"):
            alike = (
                each.hit
                for each in self._suspicions
                if each.hit.check is Check.REPLICAS and each.hit.site == gravest.hit.site
            )
            return name_hosts(host for hit in (gravest.hit, *alike) for host in hit.hosts)
        gaps = [*self._watch.unwatched.values(), *self._unreached()]
        return name_hosts(self.unrecorded_by_host() or (each.host for each in gaps or self._watch.nodes.values()))

    def gravest(self) -> Suspicion | None:
        """The first of the gravest kind, unless software explains them all."""
        order = ("faulty", "diverged", "untested", "undecided", "not-reproduced")
        unexplained = [each for each in self._suspicions if each.outcome in order]
        return min(unexplained, key=lambda each: order.index(each.outcome), default=None)

    def judge_one(self, suspicion: Suspicion) -> Judgement:
        """Of one that was concluded to be `faulty` or `diverged`."""
        assert suspicion.concluded
        reason = f"{sentence(suspicion.describe())} {sentence(suspicion.concluded.detail)}"
        if not (culprit := culprit_of(self._state, suspicion.concluded.convicted, suspicion.concluded.attribution)):
            return Judgement(Verdict.DIVERGED, f"{reason} Nobody is accused.{self._aside()}", TRY_THE_REPRODUCER)
        on_that_device = (each.hit for each in self._suspicions if each.outcome != "software")
        steps = [each.step for each in on_that_device if (each.host, each.device) == (culprit.host, culprit.device)]
        first = min(steps, default=suspicion.hit.step)
        reason += f" It first showed in step {first:,}. Earlier steps were only sampled, so they may be wrong too."
        goes_on = self._leaves_the_job_running and not (self._watch.has_stopped or self._watch.jobs_ended)
        action = "take it out of service" + ("; the job is still running on it" if goes_on else "")
        return Judgement(Verdict.FAULTY, f"{reason} {self._what_was_done(first)}{self._aside()}", action, culprit)

    def why_unwatched(self) -> Iterator[str]:
        ended = self._state.ended
        if ended and ended.cut_short:
            yield f"the job is no longer watched: {ended.cut_short}"
        elif self._watch.has_stopped and not ended:
            yield "the job is no longer watched: its coordinator was killed"
        for each in list(self._watch.unwatched.values())[:3]:
            yield f"the job is no longer watched on {each.host}: {each.why}"
        if unreached := self._unreached()[:3]:
            yield f"nothing was checked on {', '.join(each.host for each in unreached)}, {_WHY_UNREACHED}"

    def _unreached(self) -> list[NodeChecked]:
        """Those on which no rank has begun, though the job has ended there, or is well under way elsewhere."""
        ended, is_under_way = self._watch.jobs_ended, self._state.training.steps > 100
        idle = (each for each in self._watch.nodes.values() if not (each.work.runs or each.is_active))
        return [
            each for each in idle if (each.node in ended or is_under_way) and each.node not in self._watch.unwatched
        ]

    def _first(self, outcome: str) -> Judgement | None:
        return next((self.judge_one(each) for each in self._suspicions if each.outcome == outcome), None)

    def _what_was_done(self, first: int) -> str:
        acts = self._state.all(Acted)
        if stop := next((each for each in acts if each.action == "stopped"), None):
            why = f", since {stop.detail}" if stop.detail else ""
            return f"The job was stopped{why}. Whatever it saved since step {first:,} is suspect."
        if acts:
            start = max(each.step or 0 for each in acts if each.detail == acts[0].detail)
            corrected = count(self._watch.work.corrected, "wrong result")
            return (
                f"From step {start:,} on, every call of {acts[0].detail} there is verified, and {corrected} replaced. "
                f"The steps from {first:,} until then are suspect."
            )
        if self._leaves_the_job_running:
            return f"The job was left running. Whatever it computed since step {first:,} is suspect."
        return f"Whatever the job saved since step {first:,} is suspect."

    def _aside(self) -> str:
        return "".join(f" {sentence(each)}" for each in self.why_unwatched())

    def _open_suspicion(self) -> Judgement | None:
        if not (gravest := self.gravest()):
            return None
        deferred = [each for each in self._state.all(Deferred) if each.hit == gravest.hit.number]
        if gravest.concluded:
            why, which = gravest.concluded.detail, "each" if gravest.hit.tied[1:] else "this"
            action = f"a check failed, and nobody is accused; pair {which} node with a healthy one"
        elif self._watch.has_stopped:
            why, action = "it was never tested", _NEVER_TESTED
        elif deferred:
            why, action = (
                f"it cannot be tested yet: {deferred[-1].why}",
                "a check failed; it is tested once the job ends",
            )
        else:
            why, action = "it is being tested", "a check failed; wait for the verdict"
        return Judgement(
            None, f"{sentence(gravest.describe())} {sentence(why)}{self._aside()}", action, status="suspicious"
        )

    def unrecorded_by_host(self) -> Counter[str]:
        """A rank counts a failed check at once, but its hit may wait for its turn before it goes on record.

        The counts are not by operator, so one kernel's hit on record, by any route, stands for all wrong repeats.
        """
        on_record = {Check.REPEAT if each.hit.route else each.hit.check for each in self._suspicions}
        found = Counter[str]()
        for node in self._watch.nodes.values():
            found[node.host] += sum(wrong for check, wrong in node.work.wrong.items() if check not in on_record)
        return +found

    def _unrecorded_hits(self) -> Judgement | None:
        if not (failed := self.unrecorded_by_host()):
            return None
        reason = f"{count(failed.total(), 'check')} failed on {name_hosts(failed)}, and no test of that has ended."
        action = _NEVER_TESTED if self._watch.has_stopped else "a check failed; wait for the verdict"
        return Judgement(None, reason + self._aside(), action, status="suspicious")

    def _gap(self) -> Judgement | None:
        if not (aside := self._aside().strip()):
            return None
        seen = f" No fault was seen in {count(checks, 'check')}." if (checks := num_checks(self._state)) else ""
        return Judgement(None, aside + seen, "this clears nothing", status="unwatched")

    def _quiet(self) -> Judgement:
        checks, steps = count(num_checks(self._state), "check"), count(self._state.training.steps, "step")
        reason = f"No fault seen in {checks} over {steps}. That is a sample of the job's work, and no proof of health."
        failure = next((each.exit_code for each in self._state.all(JobEnded) if each.exit_code), None)
        action = f"no fault seen, but the job {describe_exit(failure)}" if failure else "no fault seen"
        return Judgement(None, reason, action, status="watched")


def wrong_by_check(state: RunState, node: int | None = None) -> dict[Check, int]:
    """The ranks count what they can settle alone. For the other checks, only a hit that went on record is wrong."""
    watch = state.part(WatchState)
    counted = watch.work.wrong if node is None else watch.nodes[node].work.wrong
    hits = [x.check for x in state.all(Hit) if node is None or node == x.node or watch.nodes[node].host in x.tied]
    return {check: max(counted.get(check, 0), hits.count(check)) for check in Check}
