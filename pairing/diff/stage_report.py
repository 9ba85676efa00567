"""Turns what the judge found in one stage into counts and events."""

import math
from collections.abc import Container, Iterator, Mapping
from statistics import median

from pairing.compare.alignment import Pair
from pairing.compare.criterion import BUG_RATIO, Criterion
from pairing.compare.mismatch import Departure, Mismatch
from pairing.compare.tallies import Tallies
from pairing.diff.diff_events import Doubt, Measured, OneSided, SiteRatio
from pairing.diff.graph import Graph, Node
from pairing.diff.judge import Judged
from pairing.diff.precision import Precision
from pairing.probe.keys import CallKind, Phase, Role

_TAKEN_OVER = "dropout or another draw gives other values on the two sides; the suspect took the reference's"


class StageReport:
    def __init__(
        self, step: int, rank: int, precision: Precision, criterion: Criterion, graphs: Mapping[Role, Graph]
    ) -> None:
        self.tallies = Tallies(rank, criterion, by_layer=True)
        self._step, self._rank, self._precision, self._criterion = step, rank, precision, criterion
        self._graphs = graphs
        self._ratios: list[tuple[int, SiteRatio]] = []
        self._beyond: list[tuple[Pair, Judged | Departure]] = []
        self._one_sided: dict[tuple[Role, Phase, str], OneSided] = {}
        self._noise_shares: list[float] = []
        self._notes: set[str] = set()

    def add(self, judged: Judged) -> None:
        self._count(judged.pair, judged.site, judged.measurement.ratio, judged.doubt, judged)
        if judged.pair.probe.key.phase is Phase.FORWARD and judged.measurement.noise_share:
            self._noise_shares.append(judged.measurement.noise_share)
        if judged.is_a_draw and judged.pair.differs:
            self._notes.add(_TAKEN_OVER)

    def add_finding(self, pair: Pair, pattern: str) -> None:
        """One that takes no measuring."""
        nodes = self._nodes_of(pair)
        node, sources = next(iter(nodes.values())), {role: each.line for role, each in nodes.items() if each.line}
        found = Departure(ratio=math.inf, tensor=node.text, pattern=pattern, sources=sources)
        self._count(pair, node.modules[-1], math.inf, None, found)

    def add_unshared(self, pair: Pair) -> None:
        """A weight or an input of another shape is a finding. An activation may only be laid out otherwise."""
        key, context = pair.probe.key, pair.probe.context
        if pair.reference and pair.suspect and key.phase in (Phase.INIT, Phase.INPUT):
            sizes = f"{pair.suspect.elements:,} against {pair.reference.elements:,}"
            return self.add_finding(pair, f"another shape or kind of number, with {sizes} elements")
        for role, node in self._nodes_of(pair).items():
            if not node.is_optional and context.call is not CallKind.RECOMPUTATION:
                place = role, key.phase, (node.modules or (key.site,))[-1]
                *_, tensors, elements = self._one_sided.get(place, (0, 0))
                self._one_sided[place] = OneSided(*place, tensors + 1, elements + pair.probe.elements)
        return None

    def _nodes_of(self, pair: Pair) -> dict[Role, Node]:
        probes = {Role.REFERENCE: pair.reference, Role.SUSPECT: pair.suspect}
        return {role: self._graphs[role].probes[probe.ordinal] for role, probe in probes.items() if probe}

    def mismatches(self, but: Container[tuple[Phase, str]]) -> Iterator[Mismatch]:
        """In the suspect's order, and only of the sites that are not in `but` by then."""
        for pair, found in sorted(self._beyond, key=lambda each: each[0].ordinal):
            if (pair.probe.key.phase, pair.probe.key.site) not in but:
                yield pair.mismatch(departure=found.departure(self._precision) if isinstance(found, Judged) else found)

    def measured(self) -> Measured:
        worst: dict[tuple[Phase, str, bool], SiteRatio] = {}
        for _, each in sorted(self._ratios, key=lambda each: each[0]):
            key = each.phase, each.site, bool(each.doubt)
            worst[key] = max(worst.get(key, each), each, key=lambda each: each.ratio)
        return Measured(
            step=self._step,
            rank=self._rank,
            precision=self._precision.name,
            ratios=tuple(worst.values()),
            one_sided=tuple(self._one_sided.values()),
            resolution=BUG_RATIO * median(self._noise_shares) if self._noise_shares else None,
            notes=tuple(self._notes),
        )

    def _count(self, pair: Pair, site: str, ratio: float, doubt: Doubt | None, found: Judged | Departure) -> None:
        """Under the site that computed it, which need not be the one that it was probed at."""
        reference, suspect = (
            each and each._replace(key=each.key._replace(site=site), signature=0)
            for each in (pair.reference, pair.suspect)
        )
        self.tallies.count(pair := Pair(reference, suspect, pair.ordinal, ratio=0 if doubt else ratio))
        self._ratios.append((pair.ordinal, SiteRatio(pair.probe.key.phase, site, ratio, doubt)))
        if self._criterion.counts(pair):
            self._beyond.append((pair, found))
