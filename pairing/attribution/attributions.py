"""What attribution has observed of one mismatch. Each such event takes the place of the last one with its number."""

import copy
from collections.abc import Sequence
from enum import StrEnum
from typing import Any, Literal, Self

from pairing.compare.mismatch import Difference, Mismatch
from pairing.probe.keys import Role
from pairing.record import Event, Fact, Record
from pairing.store.state import Part, RunState

SHAPES_SHOWN = 4


class Stage(StrEnum):
    ISOLATING = "isolating"
    ARBITRATING = "arbitrating"
    REPRODUCING = "reproducing"
    DONE = "done"
    CUT_OFF = "cut-off"


class IsolatedOperator(Record):
    """Its inputs were equal on both sides, and its outputs were not."""

    name: str
    source: str | None = None
    rank: int
    dtype: str
    shapes: tuple[tuple[int, ...], ...]
    """Of its first few inputs."""

    @classmethod
    def of(cls, name: str, source: str | None, rank: int, inputs: Sequence[Any], outputs: Sequence[Any] = ()) -> Self:
        """Each tensor is anything with a `dtype` and a `shape`."""
        dtype = max((each.dtype for each in (*inputs, *outputs)), key=lambda each: "float" in each)
        return cls(name=name, source=source, rank=rank, dtype=dtype, shapes=[x.shape for x in inputs[:SHAPES_SHOWN]])


class Tries(Record):
    """What one GPU, or one core, gave for the operator."""

    role: Role
    device: str
    core: int | None = None
    threads: int = 1
    is_own: bool
    """The rank in question computes there."""
    runs: int
    counts: tuple[tuple[int, int], ...]
    """The digests of its commonest results, and of each side's, with how often they came."""


class Float64Check(Record):
    """What one host's CPU made of one result from each side."""

    beyond: dict[Role, int]
    """How many elements lie beyond their rounding bound."""
    norm: float


class Reproducer(Record):
    folder: str
    has_real_inputs: bool
    runs: int
    shapes: tuple[tuple[int, ...], ...]
    against: Literal["bits", "itself", "float64"] = "bits"
    """What it compares each result with: a healthy device's, or else the other results or the rounding bound."""


class OperatorFindings(Record):
    """What the tests on one operator case observed. The suspect is the device in question; the other is a witness."""

    block_tries: int = 0
    """How often each side has computed the block again."""
    operator: IsolatedOperator | None = None
    obstacle: str = ""
    """What kept it from going further, in words."""
    points_to_software: bool = False
    """That obstacle would explain a mismatch between healthy nodes."""
    has_unseen_kernel: bool = False
    """Code outside torch wrote to a tensor on the way to the mismatch."""
    tries: tuple[Tries, ...] = ()
    kernels: dict[Role, tuple[str, ...]] = {}
    float64: dict[Role, Float64Check] = {}
    shuffles: dict[Role, int] = {}
    """In how many rotations of the inputs that side's odd elements moved, while the other side's stayed."""
    differences: dict[Role, Difference] = {}
    """How one result of that side departs from one of the other's."""
    reproducer: Reproducer | None = None

    def swapped(self) -> Self:
        """With each side in the other's role."""
        tries = tuple(each.model_copy(update={"role": each.role.peer}) for each in self.tries)
        checks = {
            role: each.model_copy(update={"beyond": _swapped(each.beyond)}) for role, each in self.float64.items()
        }
        by_role = {
            "kernels": self.kernels,
            "float64": checks,
            "shuffles": self.shuffles,
            "differences": self.differences,
        }
        return self.model_copy(update={"tries": tries} | {name: _swapped(each) for name, each in by_role.items()})


def _swapped(by_role: Any) -> dict[Role, Any]:
    return {role.peer: value for role, value in by_role.items()}


class Attribution(OperatorFindings, Event):
    event: Literal["attribution"] = "attribution"
    number: int
    mismatch: Mismatch
    ranks: tuple[int, ...]
    """Those that may have caused the mismatch."""
    stage: Stage = Stage.ISOLATING

    @property
    def is_under_way(self) -> bool:
        return self.stage not in (Stage.DONE, Stage.CUT_OFF)


class Attributions(Part):
    events = (Attribution,)

    def __init__(self, state: RunState) -> None:
        self.all: list[Attribution] = []

    @property
    def under_way(self) -> Attribution | None:
        return next((each for each in self.all if each.is_under_way), None)

    @property
    def first(self) -> Attribution | None:
        """One that was cut off is done again when the run resumes, and then the new one counts."""
        return next((each for each in self.all if each.stage is not Stage.CUT_OFF), self.all[-1] if self.all else None)

    def apply(self, event: Event) -> None:
        if isinstance(event, Attribution):
            self.all = [*self.all[: event.number - 1], event, *self.all[event.number :]]

    def stopped(self) -> Self:
        stopped = copy.copy(self)
        if found := self.under_way:
            stopped.apply(found.model_copy(update={"stage": Stage.CUT_OFF}))
        return stopped


def attributions_of(state: RunState) -> Attributions:
    return state.part(Attributions)


class BeyondRounding(Fact):
    """With no other device to disagree, a vetted operator was far from float64, twice on the same inputs."""

    event: Literal["beyond-rounding"] = "beyond-rounding"
    operator: IsolatedOperator
    elements: int
    node: int | None = None
    """In a sweep."""
