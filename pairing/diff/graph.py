"""What one side did in a step, without its values: which operator fed which, in what module and on what line."""

import re
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from enum import StrEnum
from itertools import takewhile
from typing import NamedTuple

COMPILED_CODE = "compiled code"
_COPIES = ("aten._to_copy", "aten.clone", "aten.copy")
_MAKES_A_BLANK = re.compile(r"aten\.(new_)?(zero|empty)")
_MOST_ALIGNED = 2000


class NodeKind(StrEnum):
    COMPUTE = "compute"
    CHOICE = "choice"
    """It picks indices by comparing values, as `topk` does."""
    COLLECTIVE = "collective"
    OPAQUE = "opaque"
    """It cannot be run again in float64."""
    WEIGHT = "weight"
    PROBE = "probe"
    DUPLICATE = "duplicate"
    """Pairing's own copy of a gradient."""


_OUR_OWN = NodeKind.PROBE, NodeKind.DUPLICATE


class Node(NamedTuple):
    kind: NodeKind
    text: str
    """An operator with its plain arguments, or a tensor in words."""
    line: str | None = None
    modules: tuple[str, ...] = ()
    """The calls that it lies in, from the outermost. For a backward operator, those of its forward one."""
    parents: tuple[int, ...] = ()
    dtype: str = ""
    is_backward: bool = False
    is_table: bool = False
    """It follows from no weight and no input, as a mask or a rotary angle does."""
    draws: int = 0
    """For a random operator, a digest of its generator's state."""
    ordinal: int | None = None
    """Of a probe."""
    is_partial: bool = False
    """A probe of only a part of what its parent wrote."""
    is_optional: bool = False
    """A probe that only makes blocks smaller. Nothing goes uncompared if the other side lacks it."""
    is_taken_over: bool = False
    """A probe of a draw or a choice itself, and not of a module's input or output."""

    @property
    def is_unseen(self) -> bool:
        return self.kind is NodeKind.OPAQUE and not self.is_table

    @property
    def name(self) -> str:
        return self.text.partition("(")[0]


@dataclass(frozen=True)
class Block:
    """The operators that a probe's tensor was computed by, back to tensors that the two sides had in common."""

    probe: Node
    nodes: dict[int, Node]
    """By their numbers, in order."""
    inputs: dict[int, Node]
    """The probes that it begins at, by ordinal."""

    def of_kind(self, kind: NodeKind) -> list[Node]:
        return [node for node in self.nodes.values() if node.kind is kind]

    @property
    def operators(self) -> list[Node]:
        """Those of the probe's own pass."""
        found = [node for node in self.nodes.values() if node.kind is not NodeKind.WEIGHT]
        return [node for node in found if node.is_backward] or found if self.probe.is_backward else found

    @property
    def types(self) -> set[str]:
        return {node.dtype for node in self.nodes.values()} - {""}

    @property
    def unseen(self) -> list[Node]:
        return [node for node in self.nodes.values() if node.is_unseen]

    @property
    def is_compiled(self) -> bool:
        return any(node.text == COMPILED_CODE for node in self.nodes.values())

    def module(self, *also: Node) -> str:
        """The innermost one that all of its arithmetic lies in. With none, the one that it was probed at."""
        paths = [node.modules for node in self.operators if not node.is_table] or [self.probe.modules]
        paths += [node.modules for node in also]
        shared = list(takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False)))
        if shared:
            return paths[0][len(shared) - 1]
        return self.probe.modules[-1] if self.probe.modules and any(paths) else "loss"


@dataclass
class Graph:
    nodes: list[Node] = field(default_factory=list)
    probes: dict[int, Node] = field(default_factory=dict)
    """By ordinal."""

    def add(self, node: Node) -> int:
        self.nodes.append(node)
        if node.ordinal is not None:
            self.probes[node.ordinal] = node
        return len(self.nodes) - 1

    @property
    def types(self) -> set[str]:
        """The floating-point ones that its operators gave."""
        return {node.dtype for node in self.nodes} - {""}

    def block_of(self, ordinal: int, paired: Container[int]) -> Block:
        """`paired` has the ordinals of the probes at which the suspect went on with the reference's tensor."""
        pending, seen = list(self.probes[ordinal].parents), set[int]()
        while pending:
            if (number := pending.pop()) not in seen:
                seen.add(number)
                if (node := self.nodes[number]).ordinal not in paired or node.is_partial:
                    pending += node.parents
        nodes = {number: self.nodes[number] for number in sorted(seen)}
        inputs = {node.ordinal: node for node in nodes.values() if node.ordinal is not None and node.ordinal in paired}
        return Block(self.probes[ordinal], {at: x for at, x in nodes.items() if x.kind not in _OUR_OWN}, inputs)


def first_unlike(ours: Block, theirs: Block, declared: Container[str]) -> tuple[Node | None, Node | None] | None:
    """Where two blocks first run other operators or arguments. Casts between the `declared` types do not count."""
    one, other = (list(_without_copies(each.operators, declared))[-_MOST_ALIGNED:] for each in (ours, theirs))
    if not (one and other) or ours.is_compiled or theirs.is_compiled:
        return None
    matcher = SequenceMatcher(None, [node.text for node in one], [node.text for node in other], autojunk=False)
    for tag, start, end, other_start, other_end in matcher.get_opcodes():
        if tag != "equal":
            return one[start] if end > start else None, other[other_start] if other_end > other_start else None
    return None


def _without_copies(operators: Sequence[Node], declared: Container[str]) -> Iterator[Node]:
    computing = (node for node in operators if not _MAKES_A_BLANK.match(node.name))
    return (node for node in computing if node.name not in _COPIES or node.dtype not in declared)
