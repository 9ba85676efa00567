"""Follows a difference back through a script's variables, to the line after which it was first there.

Timers and names differ harmlessly in any two runs. So the search starts at the line that handed the difference to
torch, and only ever goes to a line that made a value which differs and was used, or that decided which lines ran.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from pairing.check.lines.visit_index import VisitIndex
from pairing.compare.generator_states import PYTHON
from pairing.script.lines.visits import RETURNED, Did, Kind, Visit

_MOST_LEADS = 4
_MAKE_A_GENERATOR = {"default_rng", "RandomState", "Random", "SeedSequence", "manual_seed", "seed"}


@dataclass(frozen=True)
class LineOrigin:
    visit: Visit
    variable: str | None = None
    """One that differs after it."""
    is_a_branch: bool = False
    """The runs went on at different lines."""
    was_given: str | None = None
    """A variable that differed before it already, though no logged line made it so."""
    generator: str | None = None
    """A global one, whose state differed as the line drew from it."""
    is_unseeded: bool = False
    has_its_own_generators: bool = False
    """It ran in a process that does not have that generator's state from the rank's."""
    makes_a_seed: bool = False
    collects_from_threads: bool = False
    """Several threads run it, and it changes a value that it reads."""
    set_up_by: Visit | None = None
    """It called a method of a library's object that this line uses, and whose state cannot be seen."""

    @property
    def clock_lines(self) -> list[str]:
        """Those that read the clock for a seed."""
        return [line for (line,) in self.visit.noted(Did.READ_THE_CLOCK)] if self.makes_a_seed else []

    @property
    def uses_a_set(self) -> bool:
        reads = self.visit.reads.values()
        return bool({"set", "frozenset", "hash"} & {*self.visit.calls}) or any(x.kind is Kind.SET for x in reads)


def line_origin(ours: VisitIndex, theirs: VisitIndex, start: Visit) -> LineOrigin:
    """`start` is one of theirs."""
    return _Slice(ours, theirs).origin_from(start)


class _Slice:
    def __init__(self, ours: VisitIndex, theirs: VisitIndex) -> None:
        self._ours, self._theirs = ours, theirs
        self._our_values = {(each.line, *value) for each in ours.helpers for value in _values_of(each)}
        counts: Counter[str] = Counter()
        self._ahead: set[Visit] = set()
        """A worker may have got further in one run, and what it did then is no difference."""
        for visit in theirs.helpers:
            counts[visit.line] += 1
            if counts[visit.line] > ours.most_visits[visit.line]:
                self._ahead.add(visit)

    def origin_from(self, start: Visit) -> LineOrigin:
        """Depth first. A lead may end at an argument, and so back at its caller, and then the next one is tried."""
        pending, seen, fallback = [(start, False)], set[Visit](), start
        timers: list[LineOrigin] = []
        """A duration often travels beside the data. So any other origin comes before these, and so does a later one."""
        while pending:
            visit, makes_a_seed = pending.pop()
            if visit in seen:
                continue
            seen.add(visit)
            makes_a_seed |= any(each.rpartition(".")[2] in _MAKE_A_GENERATOR for each in visit.calls)
            if generator := self._generator_that_differs(visit):
                seed = self._theirs.last_seed(visit, generator)
                if not (seed and seed[0] and seed[1] not in self._ours.seeds()):
                    return self._draw(visit, generator, is_unseeded=not seed)
                pending.append((seed[0], True))
                continue
            leads, given = list(self._leads(visit)), self._differing_reads(visit)
            if not leads and (draws := visit.noted(Did.DREW)) and self._runs_in_several_threads(visit):
                return self._draw(visit, draws[0][0], is_unseeded=False)  # The same numbers, but for other tasks.
            if not (leads or given) and visit.noted(Did.READ_THE_CLOCK) and not makes_a_seed:
                timers.append(self._origin(visit, makes_a_seed=False))
            elif not (leads or given):
                return self._origin(visit, makes_a_seed=makes_a_seed)
            if not given or (not leads and self._theirs.is_main(visit)):
                fallback = visit
            pending += [(each, makes_a_seed) for each in reversed(leads)]
        return max(timers, key=lambda each: each.visit.number) if timers else self._origin(fallback, makes_a_seed=False)

    def _origin(self, visit: Visit, *, makes_a_seed: bool) -> LineOrigin:
        set_ups = (each.changed_in[-1] for each in visit.reads.values() if each.kind is Kind.OPAQUE and each.changed_in)
        set_up = self._theirs.numbered(max(set_ups, default=None), visit.process)
        return LineOrigin(
            visit,
            set_up_by=set_up if set_up and set_up.calls and set_up.line != visit.line else None,
            variable=next(iter(self._differing_writes(visit)), None),
            is_a_branch=_is_a_parting(visit, self._theirs, self._ours),
            was_given=next(iter(self._differing_reads(visit)), None),
            makes_a_seed=makes_a_seed,
            collects_from_threads=self._runs_in_several_threads(visit)
            and not visit.writes.keys().isdisjoint(visit.reads),
        )

    def _runs_in_several_threads(self, visit: Visit) -> bool:
        alike = (each for each in self._theirs.helpers if (each.process, each.line) == (visit.process, visit.line))
        return any(each.thread != visit.thread for each in alike)

    def _draw(self, visit: Visit, generator: str, *, is_unseeded: bool) -> LineOrigin:
        is_forked = bool(self._theirs.processes[visit.process].forked_from)
        is_apart = visit.process != self._theirs.process and (generator == PYTHON or not is_forked)
        return LineOrigin(visit, generator=generator, is_unseeded=is_unseeded, has_its_own_generators=is_apart)

    def _leads(self, visit: Visit) -> Iterator[Visit]:
        theirs, given = self._theirs, self._differing_reads(visit)
        called = theirs.called_by(visit)
        yield from islice((each for each in called if RETURNED in self._differing_writes(each)), _MOST_LEADS)
        if visit.noted(Did.WAITED):
            yield from islice(filter(self._hands_over_a_difference, theirs.helpers), _MOST_LEADS)
        makers = [maker for name in given for maker in self._makers(visit, name)]
        yield from sorted(makers, key=lambda each: each.ended or each.number)
        if given and not makers and (caller := theirs.numbered(visit.caller, visit.process)):
            yield caller
        if not given:  # It may have built an object, or the other run may not have come here at all.
            yield from islice((x for x in called if any("." in y for y in self._differing_writes(x))), _MOST_LEADS)
            if theirs.is_main(visit) and not _counterpart(visit, self._ours):
                yield from _parting_before(visit, theirs, self._ours)

    def _makers(self, visit: Visit, name: str) -> Iterator[Visit]:
        """A line that only one run had reached by then stands for the branch that led to it."""
        ours, theirs = self._ours, self._theirs
        twin, writers = _counterpart(visit, ours) if theirs.is_main(visit) else None, theirs.writers(visit, name)
        for writer in writers:
            if twin and theirs.is_main(writer) and not _was_reached(writer, ours, before=twin):
                yield from _parting_before(writer, theirs, ours)
            elif self._differing_writes(writer):
                yield writer
        if twin:
            for writer in ours.writers(twin, name):
                if ours.is_main(writer) and not _was_reached(writer, theirs, before=visit):
                    yield from filter(None, (_counterpart(x, theirs) for x in _parting_before(writer, ours, theirs)))
        elif not any(map(self._differing_writes, writers)):
            yield from islice(filter(self._generator_that_differs, theirs.before_in_its_call(visit)), 1)

    def _hands_over_a_difference(self, visit: Visit) -> bool:
        is_a_result = visit.caller is None and RETURNED in self._differing_writes(visit)
        return is_a_result or bool(visit.noted(Did.SENT) and (self._differing(visit) or visit.noted(Did.DREW)))

    def _differing(self, visit: Visit) -> list[tuple[str, str]]:
        """In a helper, a value differs if no helper of the other run had it at that line."""
        values = _values_of(visit)
        if not self._theirs.is_main(visit):
            return [] if visit in self._ahead else [x[:2] for x in values if (visit.line, *x) not in self._our_values]
        if not (twin := _counterpart(visit, self._ours)):
            return []
        theirs = {(use, name): value for use, name, value in _values_of(twin)}
        # A line that is still under way has written nothing yet.
        known = (each for each in values if each[:2] in theirs or (each[0] == "writes" and twin.ended))
        return [(use, name) for use, name, value in known if theirs.get((use, name)) != value]

    def _differing_reads(self, visit: Visit) -> list[str]:
        return [name for use, name in self._differing(visit) if use == "reads"]

    def _differing_writes(self, visit: Visit) -> list[str]:
        return [name for use, name in self._differing(visit) if use == "writes"]

    def _generator_that_differs(self, visit: Visit) -> str | None:
        return next((name for use, name in self._differing(visit) if use == "draws"), None)


def _values_of(visit: Visit) -> list[tuple[str, str, object]]:
    """Each with its use and its name."""
    return [
        *(("reads", name, read.fingerprint) for name, read in visit.reads.items()),
        *(("writes", name, fingerprint) for name, fingerprint in visit.writes.items()),
        *(("draws", generator, state) for generator, state in visit.noted(Did.DREW)),
    ]


def _counterpart(visit: Visit, other: VisitIndex) -> Visit | None:
    return other.by_place.get((visit.step, visit.line, visit.repetition))


def _was_reached(visit: Visit, other: VisitIndex, before: Visit) -> bool:
    return bool((twin := _counterpart(visit, other)) and twin.number < before.number)


def _is_a_parting(visit: Visit, own: VisitIndex, other: VisitIndex) -> bool:
    """A line that has not ended in one of the runs leads nowhere yet."""
    if not (own.is_main(visit) and (twin := _counterpart(visit, other))):
        return False
    lines = own.next_lines.get(visit.number), other.next_lines.get(twin.number)
    return lines[0] != lines[1] and (all(lines) or not (own.called_by(visit) or visit.noted(Did.PROBED)))


def _parting_before(visit: Visit, own: VisitIndex, other: VisitIndex) -> Iterator[Visit]:
    earlier = (each for each in reversed(own.main) if each.number < visit.number)
    return islice((each for each in earlier if _is_a_parting(each, own, other)), 1)
