"""Two runs' operators on the way to a probe, and the search for the one that made them differ."""

import json
from pathlib import Path
from typing import NamedTuple

OPERATORS_FILE = "operators.log"
TARGET_FILE = "target.json"


class Value(NamedTuple):
    memory: int
    """The address of its storage, which links an input to the operator that last wrote it."""
    digest: int


class Operator(NamedTuple):
    name: str
    source: str | None
    is_random: bool
    inputs: list[Value]
    outputs: list[Value]


class Blame(NamedTuple):
    operator: Operator
    inputs_equal: bool


def allocates(operator: str) -> bool:
    """Whether an operator returns memory that nothing has written to."""
    return operator.startswith(("aten.empty", "aten.new_empty"))


def read_operators(folder: Path) -> list[Operator]:
    rows = map(json.loads, (folder / OPERATORS_FILE).read_text().splitlines())
    return [
        Operator(name, source, is_random, list(map(Value._make, inputs)), list(map(Value._make, outputs)))
        for name, source, is_random, inputs, outputs in rows
    ]


def _differing(ours: list[Value], theirs: list[Value]) -> list[Value]:
    return [one for one, other in zip(ours, theirs, strict=False) if one.digest != other.digest]


def blame(ours: list[Operator], theirs: list[Operator], target: Value) -> Blame | None:
    """Follows the difference back from the probe, so that unrelated randomness is not blamed."""
    found, wanted = None, target.memory
    for one, other in zip(reversed(ours), reversed(theirs), strict=False):
        if (one.name, one.source) != (other.name, other.source):  # The runs came here by different paths.
            return Blame(other, inputs_equal=False)
        if any(value.memory == wanted for value in _differing(one.outputs, other.outputs)):
            causes = _differing(one.inputs, other.inputs)
            # What fills a tensor at random ignores what it held. lift_fresh brings in values from outside torch.
            refills = one.is_random and all(cause.memory == wanted for cause in causes) and "_." in one.name
            found = Blame(one, inputs_equal=not causes or refills)
            if found.inputs_equal or one.name.startswith("aten.lift_fresh"):
                break
            wanted = causes[0].memory
    return found
