"""What to say of a divergence that no known cause explains: what was seen, and the next step that follows from it."""

from pairing.check.causes import UNKNOWN
from pairing.check.lines.line_origin import LineOrigin
from pairing.check.logged_runs import LoggedRuns
from pairing.compare.mismatch import Mismatch
from pairing.operators.logged import Origin, allocates, computes
from pairing.probe.keys import Phase
from pairing.script.lines.visits import RETURNED, Did
from pairing.store.diagnoses import Cause

_MOST_CALLS_NAMED = 4
_BY_PHASE = {
    Phase.INIT: ("the weights differ before any step", "look at how the model is built or loaded"),
    Phase.INPUT: ("the batch differs before the model sees it", "look at how that batch is read and prepared"),
    Phase.FORWARD: ("the model's weights and inputs were equal", "look at what else that part of the model reads"),
    Phase.BACKWARD: ("the forward pass was equal", "look at the backward pass of what follows that module"),
    Phase.GRADIENT: ("the forward pass was equal", "look at the backward pass of what uses that parameter"),
    Phase.REDUCED: (
        "this rank's gradients were equal as they were computed",
        "look at what changes .grad between the backward pass and the optimizer's step",
    ),
    Phase.UPDATE: ("the gradients were equal", "look at the optimizer, and at whatever else writes to that tensor"),
}


def unknown(detail: str, fix: str) -> Cause:
    return Cause(kind=UNKNOWN, detail=detail, confirmed=False, fix=fix)


def from_the_probe(mismatch: Mismatch) -> Cause:
    """All that came before it was equal."""
    if mismatch.is_saved:
        return unknown("every tensor of the training was equal", "look at how the values in that file are made")
    if mismatch.only_on:
        return unknown("the runs take different paths", "look for the branch that decides whether it is computed")
    if mismatch.inputs_equal:
        return unknown("that module's inputs were equal", "look at what it computes, and at any state that it keeps")
    if mismatch.inputs_equal is False:
        return unknown("that module's inputs already differ", "look at the code that runs just before it is called")
    return unknown(*_BY_PHASE[mismatch.phase])


def from_the_logs(logged: LoggedRuns) -> Cause | None:
    if logged.line:
        return _at_a_line(logged.line)
    return _at_an_operator(origin) if logged.place and (origin := logged.place.origin) else None


def _at_an_operator(origin: Origin) -> Cause | None:
    name = origin.operator.name
    if origin.is_unseen:
        detail = "its memory changed, and no operator of torch's wrote to it"
        return unknown(detail, "look for a kernel outside torch, a NumPy view or a thread that writes to it")
    if not origin.is_same_call:
        return unknown("the runs call different operators there", "look for the branch that chooses between them")
    if not (origin.inputs_equal and computes(origin.operator)):
        return None
    if allocates(name):
        return unknown(f"it begins in new memory from {name}", "fill that memory before it is read")
    if unequal := origin.unequal_arguments():
        detail = f"{name} was given equal tensors, but its calls differ in {', '.join(unequal)}"
        return unknown(detail, "find where that is set, and give it one value in every run")
    fix = "use another algorithm for that call; if it repeats on another machine, pair this one with that one"
    return unknown(f"{name} gave another result for equal inputs", fix)


def _at_a_line(line: LineOrigin) -> Cause:
    visit, at = line.visit, line.visit.line
    if line.generator:
        how = "nothing had seeded it" if line.is_unseeded else "it had been seeded, so something else drew or reseeded"
        fix = "seed it before that line" if line.is_unseeded else "give that line a generator of its own"
        return unknown(f"{line.generator} was in another state when {at} drew from it, and {how}", fix)
    if line.was_given:
        detail = f"{line.was_given} already differs at {at}, and no line that was logged made it so"
        return unknown(detail, f"look for a library, a thread or an earlier step that changes {line.was_given}")
    calls = ", ".join(each.lstrip(".") for each in visit.calls[:_MOST_CALLS_NAMED])
    if line.variable and not line.is_a_branch:
        what = f"what {at} returns" if line.variable == RETURNED else f"{line.variable}, after {at},"
        detail = f"{what} is the first value on the way to it that differs"
    else:
        detail = f"the runs go different ways after {at}" if line.is_a_branch else f"the difference begins at {at}"
    habits = {
        "makes a seed": (line.makes_a_seed, "use a fixed number for that seed"),
        "reads the clock": (visit.noted(Did.READ_THE_CLOCK), "keep the clock out of the computation"),
        "runs in several threads": (
            line.collects_from_threads,
            "have the threads hand over their results in a fixed order",
        ),
        "waits for another thread or process": (visit.noted(Did.WAITED), "take their results in a fixed order"),
        "reads a file": (visit.noted(Did.READ_A_FILE), "check that the file is the same in every run"),
    }
    seen = next((habit for habit, (is_seen, _) in habits.items() if is_seen), None)
    does = ", and ".join(filter(None, [calls and f"calls {calls}", seen]))
    fix = f"find which of {calls} varies, and seed it, sort its result or store it" if calls else f"look at {at}"
    if calls and len(visit.calls) == 1:
        fix = f"make {calls} give the same in every run: seed it, sort its result, or store that"
    if line.set_up_by:
        does += f", and uses an object that {line.set_up_by.calls[-1]} set up at {line.set_up_by.line}"
        fix = f"look first at {line.set_up_by.line}: if that varies, do it once and store its result"
    return unknown(f"{detail}; that line {does}" if does else detail, habits[seen][1] if seen else fix)
