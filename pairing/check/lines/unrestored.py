"""Reads the lines of a resumed run for where it restored a part of its state, and for a variable that it did not."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

from pairing.check import causes
from pairing.check.lines.visit_index import VisitIndex
from pairing.compare.generator_states import NUMPY, PYTHON, TORCH
from pairing.script.lines.visits import RETURNED, Did, Kind, Visit
from pairing.store.diagnoses import Cause

_MOST_VISITS = 2000
_IN_THE_TRACE = (Kind.MODULE, Kind.OPTIMIZER)
_LOADED_INTO = {causes.MODEL_STATE: Kind.MODULE, causes.OPTIMIZER_STATE: Kind.OPTIMIZER}
RESTORED_BY_A_LINE = (causes.GENERATOR_STATE, *_LOADED_INTO)


class Unrestored(NamedTuple):
    variable: str
    changed_at: str
    begun_at: str


def unrestored_variable(index: VisitIndex, start: Visit) -> Unrestored | None:
    """The nearest that fed that visit or a branch before it, that the loop changes, and that began afresh.

    A trace knows nothing of a script's own variables, so this is a lead, and no proof.
    """
    in_the_loop = {each.line for each in index.all if each.step}
    updates = {
        name: each.line
        for each in index.all
        for name, fingerprint in each.writes.items()
        if each.step and name in each.reads and each.reads[name].fingerprint != fingerprint
    }
    branches = (each for each in reversed(index.main) if each.number < start.number and each.noted(Did.BRANCHED))
    for visit in chain(_feeding(index, [start]), _feeding(index, [x for x in branches if x.line in in_the_loop])):
        for name, read in visit.reads.items():
            if visit.line in in_the_loop and name in updates and read.kind not in _IN_THE_TRACE:
                writers = _writers_that_changed(index, visit, name)
                is_from_setup = writers and all(each.line not in in_the_loop for each in writers)
                if is_from_setup and not any(_was_loaded(index, each) for each in writers):
                    return Unrestored(name, updates[name], writers[0].line)
    return None


def _writers_that_changed(index: VisitIndex, visit: Visit, name: str) -> list[Visit]:
    """Not a line such as `x = saved.get("x", x)` that kept its value."""
    writers = index.writers(visit, name)
    while len(writers) == 1 and name in (only := writers[0]).reads and only.reads[name][0] == only.writes.get(name):
        writers = index.writers(only, name)
    return writers


def where_it_is_restored(index: VisitIndex, cause: Cause) -> dict[str, object]:
    """The fields of a `Diagnosed`. A generator's line is the first that drew after that, if one did before training."""
    setup = [each for each in index.main if not each.step]
    if cause.kind != causes.GENERATOR_STATE:
        return {"source": next((each.line for each in reversed(setup) if _restores(each, cause.kind)), None)}
    generator = next((each for each in (TORCH, PYTHON, NUMPY) if cause.detail.startswith(f"{each} differs")), None)
    seed = next((each for each in reversed(setup) if generator in dict(each.noted(Did.SEEDED))), None)
    if seed and _was_loaded(index, seed):
        draws = (each for each in setup if each.number > seed.number and generator in dict(each.noted(Did.DREW)))
        return {"source": next(draws, seed).line}
    fix = "save its state in the checkpoint, and restore it: this run did not set it from anything that it loaded"
    return {"source": seed and seed.line, "cause": cause.model_copy(update={"fix": fix})} if generator else {}


def _restores(visit: Visit, kind: str) -> bool:
    loaded = (name for name, read in visit.reads.items() if read.kind is _LOADED_INTO.get(kind))
    return any(f"{name}.load_state_dict" in visit.calls for name in loaded)


def _was_loaded(index: VisitIndex, visit: Visit) -> bool:
    return any(map(_loads, _feeding(index, [visit])))


def _feeding(index: VisitIndex, starts: list[Visit]) -> Iterator[Visit]:
    """Breadth first: those visits, the ones that returned to them, and the ones that made what they read."""
    found, seen = list(starts), set(starts)
    for visit in islice(found, _MOST_VISITS):
        yield visit
        writers = [index.writers(visit, name) for name, read in visit.reads.items() if read.kind not in _IN_THE_TRACE]
        caller = None if all(writers) else index.numbered(visit.caller, visit.process)  # One of them is an argument.
        returned = (each for each in index.called_by(visit) if RETURNED in each.writes)
        for each in (*chain.from_iterable(writers), *returned, caller):
            if each and each not in seen:
                seen.add(each)
                found.append(each)


def _loads(visit: Visit) -> bool:
    """Native code, such as that of safetensors, opens its files unseen."""
    return bool(visit.noted(Did.READ_A_FILE)) or any("load" in each.rpartition(".")[2] for each in visit.calls)
