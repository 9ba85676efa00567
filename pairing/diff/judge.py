"""Judges the probes of one step. It runs on one side, whose tape it has, and is told the other's operators."""

import math
from collections import deque
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from pairing.compare.alignment import Pair
from pairing.compare.criterion import ROUNDING_RATIO
from pairing.compare.mismatch import Departure
from pairing.diff import measuring
from pairing.diff.diff_events import Doubt
from pairing.diff.doubts import ROUNDED_TO_INTEGERS, doubt_about, lone_draw, misaligned
from pairing.diff.entries import Entry
from pairing.diff.float64_run import Float64Run, Recomputed
from pairing.diff.graph import Block, Graph, Node, NodeKind, first_unlike
from pairing.diff.measuring import Measurement
from pairing.diff.precision import Precision, coarsest
from pairing.probe.keys import Phase, Probe, Role

_EQUAL = Measurement(0)
_OF_MODULES = (Phase.FORWARD, Phase.BACKWARD)
_OF_GRADIENTS = (Phase.BACKWARD, Phase.GRADIENT, Phase.REDUCED)


class Shared(NamedTuple):
    """A probe that both sides have in the same shape."""

    pair: Pair
    probes: Mapping[Role, Probe]
    dtype: torch.dtype
    """The other side's."""
    fetch: Callable[[], Tensor]


@dataclass(frozen=True)
class Judged:
    pair: Pair
    blocks: Mapping[Role, Block]
    taped: Role
    measurement: Measurement = _EQUAL
    doubt: Doubt | None = None
    other_inputs: Mapping[Role, Node] = field(default_factory=dict)
    """For each side, a tensor that it alone computes this one from, if both have such a one."""

    @property
    def site(self) -> str:
        block, key = self.blocks[self.taped], self.pair.probe.key
        return block.module(*self.other_inputs.values()) if key.phase in _OF_MODULES else block.probe.modules[-1]

    @property
    def is_a_draw(self) -> bool:
        return all(block.probe.is_taken_over and _last_of(block).draws for block in self.blocks.values())

    def departure(self, precision: Precision) -> Departure:
        reference, suspect = (self.blocks[role] for role in Role)
        unlike = dict(zip(Role, first_unlike(reference, suspect, precision.declared) or (None, None), strict=True))
        places = {
            role: unlike[role] or self.other_inputs.get(role) or _last_of(block) for role, block in self.blocks.items()
        }
        return Departure(
            ratio=self.measurement.ratio,
            tensor=reference.probe.text,
            pattern=self.measurement.pattern(),
            remarks=tuple(filter(None, [lone_draw(self.blocks), *self._remarks(precision)])),
            operators={role: node.text for role, node in unlike.items() if node},
            sources={role: node.line for role, node in places.items() if node.line},
        )

    def _remarks(self, precision: Precision) -> Iterator[str]:
        for role, block in self.blocks.items():
            other = self.blocks[role.peer]
            if node := self.other_inputs.get(role):
                yield f"the {role} computes it from {node.text}"
            if block.is_compiled:
                yield f"the {role} computes it with compiled code, whose layers show with TORCHDYNAMO_DISABLE=1"
            if other.unseen:
                continue
            for dtype in sorted(block.types - other.types - precision.declared - {"float64"}):
                yield f"only the {role} computes in {dtype} here"
            theirs = {each.text for each in other.of_kind(NodeKind.WEIGHT)}
            for node in [each for each in block.of_kind(NodeKind.WEIGHT) if each.text not in theirs][:1]:
                yield f"only the {role} uses {node.text}"


class Judge:
    def __init__(
        self,
        role: Role,
        graphs: Mapping[Role, Graph],
        entries: deque[Entry],
        precision: Precision,
        tick: Callable[[], object],
    ) -> None:
        self.precision, self._role, self._graphs = precision, role, graphs
        self._run = Float64Run(entries, precision, tick)
        self._paired: dict[Role, dict[int, int]] = {each: {} for each in Role}
        """From each side's ordinals to the suspect's."""
        self._types: dict[int, torch.dtype] = {}
        self._misaligned: Doubt | None = None

    def judge(self, stage: list[Shared], weights: Container[str], *, has_scaler: bool) -> Iterator[Judged]:
        """`weights` names those that both sides have. With equal bits throughout, nothing is computed."""
        for each in stage:
            for role, probe in each.probes.items():
                self._paired[role][probe.ordinal] = each.pair.ordinal
            is_admitted = each.dtype.is_floating_point and self.precision.admits(each.dtype)
            self._types[each.probes[self._role].ordinal] = each.dtype if is_admitted else torch.float64
        differing = {}
        for each in stage:
            blocks = {role: self._graphs[role].block_of(each.probes[role].ordinal, self._paired[role]) for role in Role}
            judged = Judged(each.pair, blocks, self._role)
            if judged.is_a_draw:  # The suspect takes it over. So its values are of no account, but its arguments are.
                is_alike = len({_last_of(block).text for block in blocks.values()}) == 1
                yield judged if is_alike else replace(judged, measurement=Measurement(math.inf))
            elif each.pair.differs:
                differing[each.probes[self._role].ordinal] = each, judged
            else:
                yield judged
        for found in self._run.run(self._types) if differing else ():
            if found.probed.ordinal in differing:
                each, judged = differing[found.probed.ordinal]
                measurement = self._measure(each, judged.blocks[self._role], found, has_scaler)
                judged = replace(judged, measurement=measurement)
                yield self._looked_into(judged, weights) if measurement.ratio > ROUNDING_RATIO else judged

    def _measure(self, shared: Shared, block: Block, found: Recomputed, has_scaler: bool) -> Measurement:
        own, phase = found.probed.own, shared.pair.probe.key.phase
        tensors = {self._role: own, self._role.peer: shared.fetch()}
        if not own.is_floating_point():
            last = _last_of(block)
            measurement = measuring.of_integers(tensors, found, is_a_choice=last.kind is NodeKind.CHOICE)
            reads_numbers = any(node.dtype and not node.is_table for node in block.nodes.values())
            is_in_doubt = reads_numbers and not measurement.is_a_choice
            return measurement._replace(doubt=ROUNDED_TO_INTEGERS if is_in_doubt else None)
        return measuring.of_numbers(
            tensors,
            self._role,
            found if phase is Phase.UPDATE else found._replace(before=None),
            coarsest(self.precision.allowed(own.dtype), self._types[found.probed.ordinal]),
            has_undeclared_cast=bool(block.types & self.precision.undeclared),
            may_overflow=has_scaler and phase in _OF_GRADIENTS and "float16" in self.precision.declared,
        )

    def _looked_into(self, judged: Judged, weights: Container[str]) -> Judged:
        blocks, measurement = judged.blocks, judged.measurement
        doubt = doubt_about(blocks, self._role, () if measurement.is_a_choice else self._run.wavered, weights)
        if judged.pair.probe.key.phase is Phase.FORWARD:  # Two backward passes may save different tensors.
            judged = replace(judged, other_inputs=self._other_inputs(blocks))
            self._misaligned = self._misaligned or self._misalignment(judged)
        return replace(judged, doubt=self._misaligned or doubt or measurement.doubt)

    def _other_inputs(self, blocks: Mapping[Role, Block]) -> dict[Role, Node]:
        inputs = {role: {self._paired[role][at]: node for at, node in blocks[role].inputs.items()} for role in Role}
        own = {role: node for role in Role for at, node in inputs[role].items() if at not in inputs[role.peer]}
        return own if len(own) == len(Role) else {}

    def _misalignment(self, judged: Judged) -> Doubt | None:
        """Probes are paired by their order and shape alone."""
        probe = judged.blocks[Role.REFERENCE].probe
        if probe.is_optional and judged.measurement.is_reordered():
            return misaligned(probe, "holds the same values in another order")
        if (theirs := judged.other_inputs.get(Role.SUSPECT)) is None:
            return None
        graph, paired = self._graphs[Role.REFERENCE], self._paired[Role.REFERENCE]
        calls = (graph.block_of(at, paired) for at, node in graph.probes.items() if node.text == probe.text)
        if any(paired[at] == theirs.ordinal for block in calls for at in block.inputs):
            return misaligned(probe, "comes from calls that the two sides make in another order")
        return None


def _last_of(block: Block) -> Node:
    return block.probe if block.is_compiled else [block.probe, *block.operators][-1]
