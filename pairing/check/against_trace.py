"""Why a script differs from its trace. The recording cannot be run again, so each rerun is compared with both."""

from collections.abc import Iterator
from dataclasses import replace

from pairing.check import causes
from pairing.check.agreement import cache_read_by
from pairing.check.alone.device_tests import DeviceTests
from pairing.check.alone.stored_block import StoredBlock
from pairing.check.check_events import OddRun
from pairing.check.diagnosis import diagnose
from pairing.check.interrogation import answer_from, at_the_misplaced_input
from pairing.check.lines.unrestored import RESTORED_BY_A_LINE, unrestored_variable, where_it_is_restored
from pairing.check.lines.visit_index import VisitIndex
from pairing.check.logged_runs import LoggedRuns, log_from_outside, logging_for
from pairing.check.reruns import Reruns, agree_up_to, is_gone
from pairing.check.state_causes import Explanation
from pairing.check.subjects import Runs
from pairing.check.unexplained import from_the_probe, unknown
from pairing.compare.mismatch import Mismatch
from pairing.compare.streams import MODULE, SCRIPT
from pairing.operators.logged import is_collective
from pairing.probe.keys import Phase, Role
from pairing.record import Event
from pairing.script.launch.instruments import Compiled, LaunchOptions, Tracing
from pairing.script.launch.relaunch import as_rerun
from pairing.script.launch.runner import Outcome
from pairing.store.diagnoses import Diagnosed
from pairing.store.from_streams import StreamMismatch, StreamPair
from pairing.store.handshake import Differences
from pairing.store.kinds import RunKind

_RERUNS = 2


def without_reruns(pair: StreamPair, divergence: StreamMismatch) -> list[Diagnosed]:
    """The causes that the recorded state shows, or else what the probe does."""
    mismatch = divergence.mismatch
    guess = causes.cause(causes.RECOMPUTATION, True) if divergence.recomputed else from_the_probe(mismatch)
    if pair.step_offset and mismatch.phase is Phase.INPUT:
        guess = unknown(guess.detail, "check that it restores its place in the data, and every private generator")
    found = Explanation(pair, divergence, RunKind.VERIFY).causes() or [guess]
    return [Diagnosed(mismatch=mismatch, cause=each, source=divergence.source) for each in found]


class AgainstTrace:
    """`changes` are those between the trace's software and this run's."""

    def __init__(
        self, pair: StreamPair, divergence: StreamMismatch, outcome: Outcome, reruns: Reruns, changes: Differences
    ) -> None:
        self._pair, self._divergence, self._outcome, self._reruns = pair, divergence, outcome, reruns
        self._changed_code = [
            name.removeprefix(MODULE) for name in changes if name == SCRIPT or name.startswith(MODULE)
        ]
        self._is_unchanged = not changes
        own = tuple(map(self._in_own_steps, divergence.on_each_rank))
        self._own = replace(divergence, mismatch=own[0], together=own)
        """As this run numbers its steps and probes."""
        # One step further, a resumed run shows which of its variables the loop changes.
        last = own[0].step + bool(pair.step_offset)
        self._attach = as_rerun(outcome.options, min(last, outcome.options.limit.step or last))
        (self._found, *self._further), self._remarks = without_reruns(pair, divergence), list[str]()
        self._odd: OddRun | None = None

    def events(self, tests: DeviceTests) -> Iterator[Event]:
        """If it is cut short, what it has learned so far comes last."""
        try:
            unlike = self._search(tests)
        except TimeoutError:
            unlike, self._remarks = None, [*self._remarks, "the budget for reruns ran out"]
        except KeyboardInterrupt:
            yield self._diagnosed("the search was interrupted")
            raise
        if unlike:
            yield from self._as_a_check(unlike, tests)
        else:
            yield from filter(None, [self._odd, self._diagnosed(), *self._further])

    def _diagnosed(self, *remarks: str) -> Diagnosed:
        detail = "; ".join([self._found.cause.detail, *self._remarks, *remarks])
        return self._found.model_copy(update={"cause": self._found.cause.model_copy(update={"detail": detail})})

    def _learn(self, **fields: object) -> None:
        self._found = self._found.model_copy(update=fields)

    def _in_own_steps(self, mismatch: Mismatch) -> Mismatch:
        return mismatch.model_copy(update={"step": mismatch.step - self._pair.step_offset, "reference_ordinal": None})

    def _search(self, tests: DeviceTests) -> Outcome | None:
        """Gives a rerun that is unlike this run, if the script does not repeat itself."""
        if self._found.cause.confirmed:
            if self._own.mismatch.phase is not Phase.REDUCED:  # No line restores a gradient that was lost.
                self._find_where_it_restores()
            return None
        if self._try_the_traces_layout():
            return None
        first = self._launch(self._attach, "running it again")
        second = self._launch(self._attach, "running it again", against=first)
        if failed := next((each for each in (first, second) if each.failure), None):
            self._remarks.append(f"a rerun {failed.detail}")
        elif not (unlike := [each for each in (first, second) if not self._is_like_this_run(each)]):
            self._after_an_odd_one(Role.REFERENCE, second, tests)
        elif all(map(self._is_like_the_trace, (first, second))):
            self._after_an_odd_one(Role.SUSPECT, second, tests)
        elif overwritten := cache_read_by(unlike[0]):
            self._remarks.append(f"it cannot be run again, since it has overwritten {overwritten}")
        else:
            return unlike[0]
        return None

    def _launch(self, attach: LaunchOptions, doing: str, against: Outcome | None = None) -> Outcome:
        if not self._outcome.is_compiled:  # A log would make it run eagerly.
            attach = logging_for(self._own, attach, Role.SUSPECT, against)
            attach = replace(attach, tracing=replace(attach.tracing, goes_on=True))
        return self._reruns.launch(attach, doing)

    def _is_like_this_run(self, rerun: Outcome) -> bool:
        return is_gone(self._own, Runs(self._outcome, rerun, 2))

    def _is_like_the_trace(self, rerun: Outcome) -> bool:
        if rerun.failure or self._divergence.mismatch.is_saved:
            return False
        pair = replace(self._pair, suspect=rerun.streams, last_step=self._divergence.mismatch.step, files={})
        return agree_up_to(self._divergence, pair)

    def _find_where_it_restores(self) -> None:
        found = [self._found, *self._further]
        if self._pair.step_offset and any(each.cause.kind in RESTORED_BY_A_LINE for each in found):
            logged = self._attach.up_to(1).logging(Tracing()).with_pins(compiled=Compiled.EAGER)
            rerun = self._reruns.launch(logged, "finding the line that restores it")
            index = VisitIndex(rerun, self._own.mismatch.rank)
            self._found, *self._further = (x.model_copy(update=where_it_is_restored(index, x.cause)) for x in found)

    def _try_the_traces_layout(self) -> bool:
        moved = Explanation(self._pair, self._divergence, RunKind.VERIFY).placements_that_differ()
        if not moved or self._divergence.mismatch.phase in (Phase.INIT, Phase.INPUT):
            return False
        as_recorded = self._attach.with_pins(placements={name: str(ours) for name, (ours, _) in moved.items()})
        if not self._is_like_the_trace(pinned := self._launch(as_recorded, "laying out its tensors as in the trace")):
            return False
        if not self._is_like_this_run(plain := self._launch(self._attach, "running it again", against=pinned)):
            return False
        site = self._divergence.mismatch.site
        name = min(moved, key=lambda each: not each.startswith(site))
        how = moved[name][1].against(moved[name][0], "new run", "trace")
        detail = f"the values are equal, but {name} {how}; laid out as in the trace, a rerun gives the trace's bits"
        self._learn(cause=causes.layout(detail, *moved[name]))
        self._learn(**at_the_misplaced_input(LoggedRuns(self._own, pinned, plain)))
        return True

    def _after_an_odd_one(self, role: Role, rerun: Outcome, tests: DeviceTests) -> None:
        """Both reruns agree with the other."""
        mismatch = self._own.mismatch
        if self._outcome.is_compiled:
            rerun = log_from_outside(self._own, self._attach, self._reruns).theirs
        stored = StoredBlock.read(rerun.folder, mismatch.rank)
        has_a_lead = self._name_the_line(rerun, stored) if role is Role.REFERENCE else False
        if self._changed_code and role is Role.REFERENCE:
            names = ", ".join("the script" if each == SCRIPT else each for each in self._changed_code)
            self._remarks.append(f"this run repeats itself, and {names} changed since it was recorded")
            return
        is_computed = mismatch.phase not in (Phase.INIT, Phase.INPUT) and not (mismatch.is_saved or mismatch.only_on)
        if is_computed and stored and stored.block.computing and not has_a_lead:
            answer = answer_from(tests.investigate(stored, self._divergence.mismatch, None), stored)
            self._remarks += filter(None, [answer.ruled_out])
            if answer.cause or answer.is_final:
                self._learn(**answer.fields, cause=answer.cause or self._found.cause)
                return
        agreed_before = mismatch.step > 1 or role is Role.SUSPECT
        if role is Role.REFERENCE and not (is_computed and (agreed_before or not has_a_lead)):
            self._remarks.append("this run repeats itself")
            return
        is_sudden = is_computed and agreed_before and not has_a_lead and (self._is_unchanged or role is Role.SUSPECT)
        # A setting or a counter can take effect in any step too. But that would not single out some of the ranks.
        is_a_sighting = is_sudden and (role is Role.SUSPECT or len(self._own.on_each_rank) < len(rerun.by_rank()))
        self._odd = OddRun(role=role, reruns=_RERUNS, is_sudden=is_sudden, is_a_sighting=is_a_sighting)
        if is_sudden:
            same = "restored all of its state" if self._pair.step_offset else "had the same arguments and files"
            fix = f"if this run {same}, pair the recording's node with a healthy one"
            if is_a_sighting:
                fix = "soak that node; if it stays clean, look for something that the script does only now and then"
            self._learn(cause=unknown(self._found.cause.detail, fix))

    def _name_the_line(self, rerun: Outcome, stored: StoredBlock | None) -> bool:
        """Whether the script's software gives a reason for the difference."""
        mismatch = self._own.mismatch
        index = VisitIndex(rerun, mismatch.rank)
        visit = index.at_probe(mismatch.rank, mismatch.step, mismatch.ordinal)
        operators = stored.block.operators if stored else []
        last = next((each.source for each in reversed(operators) if each.source), None)
        self._learn(source=self._found.source or last or (visit.line if visit else None))
        if self._pair.step_offset and visit and (lost := unrestored_variable(index, visit)):
            detail = (
                f"{lost.variable} is read on the way to it, and changes at {lost.changed_at} as the script trains; "
                f"this run began with its value from {lost.begun_at}, and from nothing that it loaded"
            )
            self._learn(
                cause=unknown(detail, f"save {lost.variable} in the checkpoint, and restore it"), source=lost.begun_at
            )
            return True
        num_ranks = len(self._own.on_each_rank)
        sums = (each.name for each in operators if is_collective(each.name) and "reduce" in each.name)
        if (name := next(sums, None)) and num_ranks == len(rerun.by_rank()) >= causes.FEWEST_FOR_AN_ORDER:
            detail = f"{name} sums in another order: on all {num_ranks} ranks, every tensor before it is equal"
            fix = "give both runs the same ranks, devices and collective algorithm"
            self._learn(cause=unknown(detail, fix).model_copy(update={"kind": causes.REDUCTION_ORDER}), op=name)
            return True
        return False

    def _as_a_check(self, unlike: Outcome, tests: DeviceTests) -> Iterator[Diagnosed]:
        attach = self._attach.up_to(self._own.mismatch.step)
        for number, found in enumerate(diagnose(Runs(self._outcome, unlike, 2), attach, self._reruns, tests)):
            shifted = found.mismatch.model_copy(update={"step": found.mismatch.step + self._pair.step_offset})
            cause = found.cause.model_copy(
                update={"detail": f"{found.cause.detail}; so this run does not repeat itself"}
            )
            first = {"mismatch": self._divergence.mismatch, "cause": cause, "is_from_eager_rerun": False}
            yield found.model_copy(update={"mismatch": shifted} if number else first)
