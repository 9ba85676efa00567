"""What attribution has observed of one mismatch. Each such event takes the place of the last one with its number."""

from enum import StrEnum
from typing import Literal

from pairing.compare.mismatch import Difference, Mismatch, Record
from pairing.probe.keys import Role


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


class Attribution(Record):
    event: Literal["attribution"] = "attribution"
    number: int
    mismatch: Mismatch
    ranks: tuple[int, ...]
    """Those that may have caused the mismatch."""
    stage: Stage = Stage.ISOLATING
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

    @property
    def is_under_way(self) -> bool:
        return self.stage not in (Stage.DONE, Stage.CUT_OFF)
