"""Reads logged reruns for where a divergence begins: its operator, the line that drew, or its compiled graph."""

import json
from itertools import compress, islice
from typing import NamedTuple

from pairing.compare.mismatch import Difference
from pairing.compare.streams import GRAPH, StreamId
from pairing.operators.logged import (
    Operator,
    Origin,
    allocates,
    computes,
    is_collective,
    origins,
    read_operators,
    target_file,
)
from pairing.probe.keys import Phase, Role
from pairing.script.launch.instruments import Pin
from pairing.script.launch.observations import Seen, read_observations
from pairing.script.launch.runner import Outcome
from pairing.store.from_streams import StreamMismatch

_MOST_ORIGINS = 20


class Beginning(NamedTuple):
    rank: int
    origins: list[Origin]
    difference: Difference | None
    digest: int
    """Of the probe, in the later of the two launches. So are the operators, and the visits in which they ran."""
    operators: list[Operator]
    visits: list[int | None]
    num_ranks_in_collective: int = 0
    """Those on which it begins at a collective that was given equal inputs."""

    @property
    def origin(self) -> Origin | None:
        return self.origins[0] if self.origins else None

    @property
    def is_arithmetic(self) -> bool:
        """Then all that fed those operators was equal."""
        return bool(self.origins) and all(each.is_arithmetic for each in self.origins)

    @property
    def is_in_a_collective(self) -> bool:
        return bool(self.origins) and all(x.inputs_equal and is_collective(x.operator.name) for x in self.origins)

    def shows(self, pin: Pin) -> bool:
        """Whether the difference was seen to begin at that source, so that its removal by the pin is no luck."""
        return any(_begins_at(pin, origin) for origin in self.origins if origin.is_same_call)

    def visit_that_made(self, memory: int) -> int | None:
        uses = (any(view.memory == memory for view in (*each.inputs, *each.outputs)) for each in self.operators)
        return next(compress(self.visits, uses), None)

    def fields(self) -> dict[str, object]:
        """Of a `Diagnosed`. An operator that only passed a difference on is not named."""
        if not (origin := self.origin):
            return {"difference": self.difference}
        operator = origin.operator if origin.is_same_call else origin.other
        is_named = computes(operator) and not origin.is_unseen and (origin.inputs_equal or not origin.is_same_call)
        return {"difference": self.difference, "op": operator.name if is_named else None, "source": operator.source}


def _begins_at(pin: Pin, origin: Origin) -> bool:
    ours, theirs = origin.operator, origin.other
    if pin is Pin.TORCH:
        return ours.generator != theirs.generator
    if pin is Pin.THREADS:
        return origin.inputs_equal and ours.arguments == theirs.arguments and ours.flags != theirs.flags
    return pin is Pin.MEMORY and allocates(ours.name)


class Draw(NamedTuple):
    generator: str
    line: str
    rank: int
    step: int
    number: int


def targets(divergence: StreamMismatch, role: Role) -> list[list[int]]:
    """The probes to log operators up to, if both runs have them."""
    if divergence.mismatch.only_on or divergence.mismatch.is_saved:
        return []
    return [[divergence.process, each.rank, each.step, each.ordinal_on(role)] for each in divergence.on_each_rank]


def place_of(divergence: StreamMismatch, ours: Outcome, theirs: Outcome) -> Beginning | None:
    """None unless two logged launches differ at that probe. A rank that only received the difference comes last."""
    places = [place for each in divergence.on_each_rank if (place := _place_on(each.rank, ours, theirs))]
    place = min(places, key=lambda each: each.is_in_a_collective, default=None)
    return place and place._replace(num_ranks_in_collective=sum(each.is_in_a_collective for each in places))


def _place_on(rank: int, ours: Outcome, theirs: Outcome) -> Beginning | None:
    if not all(target_file(each.folder, rank).exists() for each in (ours, theirs)):
        return None
    (our_log, right), (their_log, wrong) = (read_operators(each.folder, rank) for each in (ours, theirs))
    if right.values == wrong.values and right.shape == wrong.shape:
        return None
    target = json.loads(target_file(theirs.folder, rank).read_text())
    difference = Difference.model_validate(target["difference"]) if "difference" in target else None
    found = list(islice(origins(our_log, their_log, right), _MOST_ORIGINS))
    return Beginning(rank, found, difference, target["digest"], their_log, target["visits"])


def draws_of(divergence: StreamMismatch, outcome: Outcome) -> list[Draw]:
    draws = map(Draw._make, read_observations(outcome.folder, Seen.DREW))
    return [each for each in draws if each.rank == divergence.mismatch.rank]


def follows_a_draw(divergence: StreamMismatch, place: Beginning, draws: list[Draw]) -> bool:
    """Whether the difference begins on a line that draws, or in the first data since the generator was first used."""
    mismatch, lines = divergence.mismatch, {each.line for each in draws}
    is_first_data = mismatch.phase in (Phase.INIT, Phase.INPUT) and draws and mismatch.step <= max(draws[0].step, 1)
    return bool(is_first_data) or any(origin.other.source in lines for origin in place.origins)


def line_of_the_extra_draw(divergence: StreamMismatch, ours: Outcome, theirs: Outcome) -> str | None:
    """The first that one run made and the other did not."""
    one, other = draws_of(divergence, ours), draws_of(divergence, theirs)
    one_sided = set(one).symmetric_difference(other)
    first = min((each for each in (*one, *other) if each in one_sided), key=lambda each: each.step, default=None)
    return first.line if first else None


def graph_at(divergence: StreamMismatch, outcome: Outcome) -> str | None:
    """The graph whose output differs, or else the one whose backward pass ran last before a gradient did."""
    mismatch, graph = divergence.mismatch, None
    for key, ordinal, *_ in outcome.streams[StreamId(divergence.process, mismatch.rank)]:
        is_past = (key.step, ordinal) >= mismatch.position
        if key.site.startswith(GRAPH) and (not is_past or key.phase is Phase.FORWARD):
            graph = key.site if key.phase is Phase.FORWARD else f"the backward pass of {key.site}"
        if is_past:
            break
    return graph
