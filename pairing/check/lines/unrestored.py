"""Reads the lines of a resumed run for where it restored a part of its state, and for a variable that it did not."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from pairing.check import causes
from pairing.check.lines.visit_index import VisitIndex
from pairing.compare.generator_states import NUMPY, PYTHON, TORCH
from pairing.script.lines.visits import Did, Kind, Visit
from pairing.store.diagnoses import Cause

_MOST_VISITS = 2000
_IN_THE_TRACE = (Kind.MODULE, Kind.OPTIMIZER)
_LOADED_INTO = {causes.MODEL_STATE: Kind.MODULE, causes.OPTIMIZER_STATE: Kind.OPTIMIZER}


class Unrestored(NamedTuple):
    variable: str
    changed_at: str
    begun_at: str


def unrestored_variable(index: VisitIndex, start: Visit) -> Unrestored | None:
    """The nearest that fed that visit, that the loop changes, and that began afresh.

    A trace knows nothing of a script's own variables, so this is a lead, and no proof.
    """
    in_the_loop = {each.line for each in index.all if each.step}
    updates = {
        name: each.line
        for each in index.all
        for name, fingerprint in each.writes.items()
        if each.step and name in each.reads and each.reads[name].fingerprint != fingerprint
    }
    for visit in _feeding(index, start):
        for name, read in visit.reads.items():
            if visit.line in in_the_loop and name in updates and read.kind not in _IN_THE_TRACE:
                writers = _writers_that_changed(index, visit, name)
                is_from_setup = writers and all(each.line not in in_the_loop for each in writers)
                if is_from_setup and not any(_loads(each) for writer in writers for each in _feeding(index, writer)):
                    return Unrestored(name, updates[name], writers[0].line)
    return None


def _writers_that_changed(index: VisitIndex, visit: Visit, name: str) -> list[Visit]:
    """Not a line such as `x = saved.get("x", x)` that kept its value."""
    writers = index.writers(visit, name)
    while len(writers) == 1 and name in (only := writers[0]).reads and only.reads[name][0] == only.writes.get(name):
        writers = index.writers(only, name)
    return writers


def line_that_restored(index: VisitIndex, cause: Cause) -> str | None:
    """For a generator, it is the first line that drew after that, if one did before the training began."""
    setup = [each for each in index.main if not each.step]
    if cause.kind == causes.GENERATOR_STATE:
        generator = next((each for each in (TORCH, PYTHON, NUMPY) if cause.detail.startswith(each)), None)
        seeds = [each for each in setup if generator in dict(each.noted(Did.SEEDED))]
        later = (each for each in setup if seeds and each.number > seeds[-1].number)
        draws = [each for each in later if generator in dict(each.noted(Did.DREW))]
        was_restored = seeds and any(map(_loads, _feeding(index, seeds[-1])))
        return next((each.line for each in (*(draws if was_restored else ()), *seeds[-1:])), None)
    for visit in reversed(setup):
        loaded = (name for name, read in visit.reads.items() if read.kind is _LOADED_INTO.get(cause.kind))
        if any(f"{name}.load_state_dict" in visit.calls for name in loaded):
            return visit.line
    return None


def _feeding(index: VisitIndex, start: Visit) -> Iterator[Visit]:
    """Breadth first: the visit, those that it called or was called by, and those that made what they read."""
    found, seen = [start], {start}
    for visit in islice(found, _MOST_VISITS):
        yield visit
        names = (name for name, read in visit.reads.items() if read.kind not in _IN_THE_TRACE)
        writers = (each for name in names for each in index.writers(visit, name))
        for each in (*writers, *index.called_by(visit), index.numbered(visit.caller, visit.process)):
            if each and each not in seen:
                seen.add(each)
                found.append(each)


def _loads(visit: Visit) -> bool:
    """Native code, such as that of safetensors, opens its files unseen."""
    return bool(visit.noted(Did.READ_A_FILE)) or any("load" in each.rpartition(".")[2] for each in visit.calls)
