"""What a diff measured at each site, and what that adds up to over its steps."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from pairing.compare.criterion import BUG_RATIO, ROUNDING_RATIO
from pairing.probe.keys import Phase, Role
from pairing.record import Event, RankFact
from pairing.store.state import Part, RunState


class Doubt(NamedTuple):
    """What could explain an error, besides rounding and a bug."""

    cause: str
    remedy: str


class SiteRatio(NamedTuple):
    """Of a site's worst tensor."""

    phase: Phase
    site: str
    ratio: float
    doubt: Doubt | None = None


class OneSided(NamedTuple):
    """Tensors that the other side has no partner for."""

    role: Role
    phase: Phase
    site: str
    tensors: int
    elements: int


class Measured(RankFact):
    """One stage of a step, on one rank."""

    event: Literal["measured"] = "measured"
    step: int
    rank: int
    precision: str
    ratios: tuple[SiteRatio, ...] = ()
    one_sided: tuple[OneSided, ...] = ()
    resolution: float | None = None
    """The error that would just have been beyond rounding, as a share of a typical forward tensor."""
    notes: tuple[str, ...] = ()


class OutOfStep(RankFact):
    """The two sides' steps are not of one kind, so this one was not judged."""

    event: Literal["out-of-step"] = "out-of-step"
    step: int
    what: str
    values: dict[Role, float]


@dataclass
class Site:
    phase: Phase
    name: str
    by_step: dict[int, float] = field(default_factory=dict)
    doubt: Doubt | None = None
    is_beyond: bool = False

    @property
    def worst(self) -> float:
        return max(self.by_step.values())

    @property
    def is_unclear(self) -> bool:
        """Steps are pooled, since one may be high by chance."""
        pooled = math.hypot(*self.by_step.values()) / math.sqrt(len(self.by_step))
        return not self.is_beyond and (pooled > ROUNDING_RATIO or self.worst > BUG_RATIO)


class DiffState(Part):
    events = (Measured,)

    def __init__(self, state: RunState) -> None:
        self.sites: dict[tuple[Phase, str], Site] = {}
        """In the order in which they were first met."""
        self.one_sided: dict[Role, Counter[tuple[Phase, str]]] = defaultdict(Counter)
        self.unshared_weights: Counter[Role] = Counter()
        """In elements."""
        self.precisions: dict[str, None] = {}
        self.resolution: float | None = None
        self.notes: dict[str, None] = {}

    @property
    def unclear(self) -> list[Site]:
        return [each for each in self.sites.values() if each.is_unclear]

    @property
    def num_one_sided(self) -> int:
        return sum(each.total() for each in self.one_sided.values())

    def apply(self, event: Event) -> None:
        if not isinstance(event, Measured):
            return
        for phase, name, ratio, doubt in event.ratios:
            site = self.sites.setdefault((phase, name), Site(phase, name))
            site.by_step[event.step] = max(ratio, site.by_step.get(event.step, 0))
            site.is_beyond |= ratio > BUG_RATIO and not doubt
            site.doubt = site.doubt or doubt
        for role, phase, name, tensors, elements in event.one_sided:
            self.one_sided[role][phase, name] += tensors
            self.unshared_weights[role] += elements if phase is Phase.INIT else 0
        if event.step:
            self.precisions[event.precision] = None
        self.resolution = max(filter(None, (self.resolution, event.resolution)), default=None)
        self.notes |= dict.fromkeys(event.notes)
