"""Finds the operator, the line and the cause of each divergence, by rerunning up to it.

A cause is confirmed only if a rerun as it is shows the divergence again, and one with that single thing
pinned does not. The pin then stays, and the search goes on to the next divergence.
"""

import json
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from pairing.attach.launcher import Outcome
from pairing.attach.options import AttachOptions, Pin
from pairing.compare.mismatch import Difference
from pairing.compare.operators import Origin, allocates, origins, read_operators, target_file
from pairing.determinism.subjects import Runs, Subject
from pairing.probe.keys import Phase, Role
from pairing.store.events import Cause, Diagnosed
from pairing.store.from_streams import StreamMismatch

MAX_RERUNS = 60

_EXPLANATIONS: dict[str, tuple[str, str]] = {
    Pin.TORCH: ("torch's generator is used before it is seeded", "call torch.manual_seed(0) before building the model"),
    Pin.PYTHON: ("Python's random module is used before it is seeded", "call random.seed(0) at the start"),
    Pin.NUMPY: ("NumPy's global generator is used before it is seeded", "call numpy.random.seed(0) at the start"),
    Pin.HASH: ("the order of a set, or a string's hash, changes the result", "sort it, or set PYTHONHASHSEED=0"),
    Pin.DATA: ("the input differs between runs", "sort directory listings, and seed every private generator"),
    Pin.MEMORY: ("memory is read before it is written", "use torch.zeros in place of torch.empty, or fill it"),
    Pin.OPERATOR: (
        "an operator's result depends on timing",
        "call torch.use_deterministic_algorithms(True) at the start",
    ),
    Pin.THREADS: ("the result depends on the CPU threads", "fix their number with torch.set_num_threads(N)"),
    Pin.ENVIRONMENT: ("a variable named in --vary changes the result", "keep it out of the computation, or fix it"),
    Pin.LEFTOVER: ("a run reads what an earlier one wrote", "give each run a fresh folder, such as {run_dir}"),
    "recomputation": (
        "a checkpointed block gives other values when it is recomputed, so its gradients are wrong",
        "keep preserve_rng_state=True, and keep other randomness and changing state out of the block",
    ),
    "unknown": ("the cause was not found", "look for clocks, process ids, threads and outside state at that line"),
}


def cause(kind: str, confirmed: bool, evidence: str = "") -> Cause:
    detail, fix = _EXPLANATIONS[kind]
    return Cause(kind=kind, detail=f"{detail} ({evidence})" if evidence else detail, confirmed=confirmed, fix=fix)


def first_guess(divergence: StreamMismatch, runs: Runs) -> Diagnosed:
    """What can be said with no rerun."""
    if divergence.recomputed:
        guess = cause("recomputation", confirmed=True)
    elif runs.other and runs.other.leftovers:
        guess = cause(Pin.LEFTOVER, False, runs.other.leftovers[0])
    elif divergence.mismatch.phase is Phase.INPUT:
        guess = cause(Pin.DATA, False)
    else:
        guess = cause("unknown", False)
    return Diagnosed(mismatch=divergence.mismatch, cause=guess)


@dataclass
class Diagnosis:
    subject: Subject
    attach: AttachOptions
    number: int
    """Of the run that differed from the first."""
    deadline: float
    num_reruns: int = 0

    def diagnose(self, runs: Runs) -> Iterator[Diagnosed]:
        while divergences := runs.pair(self.attach.stop_after).first_divergence():
            divergence, self._found = divergences[0], first_guess(divergences[0], runs)
            try:
                pins = self._explain(divergence, runs)
            except TimeoutError:
                yield self._remark("the budget for reruns ran out")
                return
            if not pins:
                yield self._found
                return
            for pin in pins:
                evidence = runs.other.leftovers[0] if pin is Pin.LEFTOVER and runs.other else ""
                yield self._found.model_copy(update={"cause": cause(pin, True, evidence)})
            last_step = self.attach.stop_after or _last_step(runs)
            pinned = [*self.attach.pins, *pins]
            self.attach = replace(self.attach, pins=pinned, stop_after=last_step, stop_from_process=divergence.process)
            try:
                runs = self._rerun(self.attach)
            except TimeoutError:
                return

    def _explain(self, divergence: StreamMismatch, runs: Runs) -> list[Pin]:
        """The fewest pins that remove a divergence. It adds what else it learns to `_found`."""
        if divergence.recomputed:
            return []
        attach = replace(self.attach, stop_after=divergence.mismatch.step, stop_from_process=divergence.process)
        if self._found.cause.kind == Pin.LEFTOVER:
            # Later launches may all resume alike, so only the first run shows what a fresh start gives.
            attach = replace(attach, pins=[*attach.pins, Pin.LEFTOVER])
            if _is_gone(divergence, Runs(runs.first, self._launch(self.number, attach), self.number)):
                return [Pin.LEFTOVER]

        recurs, blamed = self._trace_operators(divergence, attach)
        if not recurs:
            self._remark("it did not recur in a rerun")
            return []

        def is_removed_by(pins: list[Pin]) -> bool:
            return _is_gone(divergence, self._rerun(replace(attach, pins=[*attach.pins, *pins])))

        candidates: list[Pin] = [pin for pin in self.subject.pins if pin not in attach.pins and pin is not Pin.LEFTOVER]
        candidates.sort(key=lambda pin: pin not in _likely(blamed))
        if pins := fewest_that_suffice(candidates, is_removed_by):
            return pins
        if candidates:
            self._remark("no pin removes it")
        return []

    def _remark(self, remark: str) -> Diagnosed:
        guess = self._found.cause
        remarked = guess.model_copy(update={"detail": f"{guess.detail}; {remark}"})
        self._found = self._found.model_copy(update={"cause": remarked})
        return self._found

    def _trace_operators(self, divergence: StreamMismatch, attach: AttachOptions) -> tuple[bool, Origin | None]:
        """Whether the divergence comes again with nothing more pinned, and which operator begins it."""
        mismatch = divergence.mismatch
        if not mismatch.desynchronized:
            first, later = (
                [divergence.process, mismatch.rank, mismatch.step, mismatch.ordinal_on(role)] for role in Role
            )
            ours = self._launch(1, replace(attach, trace_to=[first])).folder
            theirs = self._launch(self.number, replace(attach, trace_to=[later], measure_against=str(ours))).folder
            if all(target_file(folder, mismatch.rank).exists() for folder in (ours, theirs)):
                (our_log, right), (their_log, wrong) = (read_operators(each, mismatch.rank) for each in (ours, theirs))
                if right.digest != wrong.digest:
                    blamed = next(origins(our_log, their_log, right), None)
                    measured = json.loads(target_file(theirs, mismatch.rank).read_text()).get("difference")
                    difference = measured and Difference.model_validate(measured)
                    self._found = self._found.model_copy(update={"difference": difference, **_place(blamed)})
                    return True, blamed
        return not _is_gone(divergence, self._rerun(attach)), None

    def _rerun(self, attach: AttachOptions) -> Runs:
        return Runs(self._launch(1, attach), self._launch(self.number, attach), self.number)

    def _launch(self, number: int, attach: AttachOptions) -> Outcome:
        if self.num_reruns == MAX_RERUNS or time.monotonic() > self.deadline:
            raise TimeoutError
        self.num_reruns += 1
        return self.subject.run(number, attach, self.deadline)


def _is_gone(divergence: StreamMismatch, runs: Runs) -> bool:
    """Both reruns got as far as the divergence, and agree up to and including it."""
    if runs.first.failure or not runs.other or runs.other.failure or not runs.first.streams:
        return False
    stream, mismatch = (divergence.process, divergence.mismatch.rank), divergence.mismatch
    remaining = runs.pair(mismatch.step).first_mismatches()
    return all(
        each.mismatch.position > mismatch.position for each in remaining if (each.process, each.mismatch.rank) == stream
    )


def _place(blamed: Origin | None) -> dict[str, str | None]:
    if not blamed:
        return {}
    operator = blamed.operator if blamed.is_same_call else blamed.other
    return {"op": None if blamed.is_unseen else operator.name, "source": operator.source}


def _likely(blamed: Origin | None) -> tuple[Pin, ...]:
    if blamed and blamed.operator.is_random:
        return (Pin.TORCH,)
    if blamed and allocates(blamed.operator.name):
        return (Pin.MEMORY,)
    if blamed and blamed.inputs_equal and not blamed.operator.name.startswith("aten.lift_fresh"):
        return (Pin.PYTHON, Pin.NUMPY, Pin.OPERATOR, Pin.THREADS)
    return ()


def _last_step(runs: Runs) -> int:
    """Reruns stop there, before the end of the script, where it saves and uploads."""
    return max((end.step for stream in runs.first.streams.values() for end in stream.step_ends()), default=1)


def fewest_that_suffice(candidates: list[Pin], suffice: Callable[[list[Pin]], bool]) -> list[Pin]:
    """Usually one pin; several where their causes meet in one probe. Earlier candidates are preferred."""
    if candidates and suffice(candidates[:1]):
        return candidates[:1]
    if len(candidates) < 2 or not suffice(candidates):
        return []
    needed: list[Pin] = []
    while candidates:
        # The shortest prefix that suffices ends in a pin that is needed.
        last = bisect_left(range(len(candidates) - 1), True, key=lambda n: suffice([*needed, *candidates[: n + 1]]))
        needed.append(candidates[last])
        candidates = candidates[:last] if last and not suffice(needed) else []
    return needed
