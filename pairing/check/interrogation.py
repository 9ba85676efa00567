"""Asks what the first differing operator, or line, was given and whether it repeats. Each answer is a cause."""

from collections.abc import Callable
from typing import NamedTuple

from pairing.attribution.conclusions import Varies
from pairing.check import causes
from pairing.check.alone.device_tests import DeviceTests, TestedOperator
from pairing.check.alone.stored_block import StoredBlock
from pairing.check.logged_runs import PIN_OF, LoggedRuns
from pairing.check.shared_generators import Race
from pairing.check.unexplained import unknown
from pairing.compare.mismatch import Difference
from pairing.compare.placement import Placement
from pairing.operators.logged import View
from pairing.probe.keys import Phase
from pairing.script.launch.instruments import Pin
from pairing.script.launch.observations import Seen, read_observations
from pairing.store.diagnoses import Cause

_SEED_CALLS = {Pin.PYTHON: "random.seed", Pin.NUMPY: "numpy.random.seed", Pin.TORCH: "torch.manual_seed"}


class Answer(NamedTuple):
    cause: Cause | None
    """A final answer has none if the host computes wrongly, which is a verdict of its own."""
    fields: dict[str, object] = {}
    """Of a `Diagnosed`."""
    pin: Pin | None = None
    """It holds that cause still, while a further one is looked for."""
    is_final: bool = True
    """Otherwise pins may yet say more."""
    ruled_out: str = ""


def interrogate(
    logged: LoggedRuns, tests: DeviceTests, find_race: Callable[[str | None], Race | None]
) -> Answer | None:
    return (
        _collective(logged)
        or _layout(logged, tests)
        or _unseeded_elsewhere(logged)
        or _race(logged, find_race)
        or _operator(logged, tests)
    )


def _collective(logged: LoggedRuns) -> Answer | None:
    place, num_ranks = logged.place, len(logged.theirs.by_rank())
    if not (place and place.origin and place.is_in_a_collective):
        return None
    name, fix = place.origin.operator.name, "if it is asynchronous, wait for it before its result is used"
    if place.num_ranks_in_collective < num_ranks:
        seen = f"rank {place.rank} gave {name} the same inputs in both runs, and then read other values from it"
        return Answer(unknown(seen, f"{fix}; otherwise look at what the other ranks gave it"))
    seen = f"all {num_ranks} ranks gave {name} the same inputs in both runs"
    if "reduce" in name and num_ranks >= causes.FEWEST_FOR_AN_ORDER and _is_rounding(place.difference):
        fix = "fix the collective's algorithm and the order of the ranks, or gather the parts and add them in order"
        return Answer(causes.observed(causes.REDUCTION_ORDER, f"{seen}, and it summed them in another order", fix))
    seen += ", and what they read from it differs by more than the order of a sum explains"
    return Answer(unknown(seen, f"{fix}; otherwise test the links between the ranks"))


def _is_rounding(difference: Difference | None) -> bool:
    """The mean is of relative errors, which cancellation can make far larger than one rounding."""
    if not difference or difference.non_finite:
        return False
    return (difference.severity or 0) < (0.1 if difference.dtype.endswith("16") else 1e-3)


def _layout(logged: LoggedRuns, tests: DeviceTests) -> Answer | None:
    if not ((place := logged.place) and (origin := place.origin) and origin.inputs_equal):
        return None
    if not ((inputs := origin.unequal_layouts()) and (stored := StoredBlock.read(logged.theirs.folder, place.rank))):
        return None
    position = stored.position_of(origin.other)
    if position is None or not tests.depends_on_layout(stored, place.rank, position, origin.operator):
        return None
    ours, theirs = origin.operator.inputs[inputs[0]], origin.other.inputs[inputs[0]]
    first, later = _placement(ours, theirs), _placement(theirs, ours)
    how = later.against(first, "later run", "first")
    detail = f"{origin.operator.name} was given equal values, and rounds otherwise because an input {how}"
    return Answer(causes.layout(detail, first, later), at_the_misplaced_input(logged))


def _placement(view: View, other: View) -> Placement:
    return Placement(view.misalignment, tuple(view.stride) if view.stride != other.stride else ())


def at_the_misplaced_input(logged: LoggedRuns) -> dict[str, object]:
    """The fields of a `Diagnosed` whose line is the one that made that input's memory."""
    if not (place := logged.place):
        return {}
    fields = place.fields()
    for origin in place.origins[:1]:
        for position in origin.unequal_layouts()[:1]:
            visit = logged.visits[1].numbered(place.visit_that_made(origin.other.inputs[position].memory))
            if visit and visit.line != fields["source"]:
                return fields | {"source": visit.line, "op_source": fields["source"]}
    return fields


def _unseeded_elsewhere(logged: LoggedRuns) -> Answer | None:
    if not ((line := logged.line) and line.generator and line.is_unseeded and line.has_its_own_generators):
        return None
    pin, is_forked = PIN_OF[line.generator], logged.visits[1].processes[line.visit.process].forked_from
    why = "Python seeds it anew in a forked child" if is_forked else "a new process does not inherit a seed"
    detail = f"{line.generator} is unseeded in the child process that draws at {line.visit.line}, since {why}"
    return Answer(causes.observed(pin, detail, f"call {_SEED_CALLS[pin]} in the child, with a seed for each task"))


def _race(logged: LoggedRuns, find_race: Callable[[str | None], Race | None]) -> Answer | None:
    """For a draw that got other numbers from the same seed, or a divergence that the logs have kept from coming."""
    line = logged.line
    is_a_draw = line and line.generator and not line.is_unseeded
    if not ((is_a_draw or not logged.differ) and read_observations(logged.theirs.folder, Seen.TOOK_A_TURN)):
        return None
    race = find_race(line.generator if line else None)
    if not (race and race.was_overtaken and (race.mismatch or is_a_draw)):
        return None
    return Answer(race.cause(), {"source": race.line, "op": None, "op_source": None})


def _operator(logged: LoggedRuns, tests: DeviceTests) -> Answer | None:
    """A rare fault need not strike a logged run, and a frequent one may strike it before the log begins."""
    place, mismatch = logged.place, logged.divergence.mismatch
    origin = next((each for each in place.origins if each.is_arithmetic), None) if place else None
    if place and not origin:
        came_from_before = place.origin and place.origin.is_same_call and not place.origin.inputs_equal
        if not came_from_before or mismatch.phase in (Phase.INIT, Phase.INPUT):
            return None
    for each in logged.divergence.on_each_rank:
        stored = StoredBlock.read(logged.theirs.folder, each.rank)
        if stored and stored.block.computing and not (place and origin and place.rank != each.rank):
            tested = tests.investigate(stored, each, stored.position_of(origin.other) if origin else None)
            if tested.operator or each is logged.divergence.on_each_rank[-1]:
                return answer_from(tested, stored)
    return None


def answer_from(tested: TestedOperator, stored: StoredBlock) -> Answer:
    (conclusion, operator), detail = tested, tested.conclusion.detail
    fields: dict[str, object] = {"op": operator.name, "source": operator.source, "op_source": None} if operator else {}
    if conclusion.is_miscomputed:
        return Answer(None)
    if conclusion.outcome == "software":
        pin = {Varies.WITH_THREADS: Pin.THREADS, Varies.UNLESS_DETERMINISTIC: Pin.OPERATOR}.get(conclusion.varies)
        if pin is Pin.THREADS and operator:
            detail = f"on equal inputs, {operator.name} varies with several CPU threads, and not with one"
        fix = causes.cause(pin, True).fix if pin else "use another algorithm or driver for that call"
        return Answer(causes.observed(pin or Pin.OPERATOR, detail, fix), fields, pin)
    if conclusion.outcome == "undecided":
        return Answer(unknown(detail, "pair this node with a healthy one"), fields, is_final=False)
    for name, source, odd, runs in stored.repeats:
        if odd:
            seen = f"on equal inputs, {name} gave another result in {odd} of {runs} runs in the script's own process"
            fix = "look for a thread that writes to its inputs, or for code that replaces its kernel"
            fields = {"op": name, "source": source, "op_source": None}
            return Answer(unknown(f"{seen}, and in none in a new one", fix), fields, is_final=False)
    if operator:
        seen = f"{operator.name} gave another result for equal inputs, but repeats itself within a process: {detail}"
        fix = "turn off autotuning, which may choose another kernel at each launch; or else pair this node with another"
        return Answer(unknown(seen, fix), fields, is_final=False)
    return Answer(None, is_final=False, ruled_out=detail)
