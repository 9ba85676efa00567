"""Two runs' operators on the way to a probe, and the search for the one that made them differ."""

import json
import math
import os
from collections.abc import Iterator, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

CPU_ALIGNMENT = 64
"""In bytes. torch aligns the memory that it allocates so, but NumPy's and a mapped file's may lie anywhere."""


class View(NamedTuple):
    """A tensor, as a place in memory and the digest of what lay there."""

    memory: int
    """The number of its storage, which links an input to the operator that last wrote it."""
    digest: int
    """0 if its contents are of no account, as when an operator only overwrites it."""
    dtype: str
    shape: list[int]
    stride: list[int]
    offset: int
    item_bytes: int
    device: str
    skew: int = 0
    """How many bytes past an aligned address its storage begins."""
    values: int = 0
    """The digest of its elements in their own order, whatever their order in memory."""

    @property
    def misalignment(self) -> int:
        return (self.skew + self.offset * self.item_bytes) % CPU_ALIGNMENT

    @property
    def span(self) -> tuple[int, int]:
        """Its first byte in the storage, and the one after its last."""
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.stride, strict=True))
        return self.offset * self.item_bytes, (self.offset + (last + 1 if all(self.shape) else 0)) * self.item_bytes

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.item_bytes


class Kind(StrEnum):
    COMPUTE = "compute"
    """One of aten's, which can be run again from its arguments."""
    VIEW = "view"
    OPAQUE = "opaque"
    """A collective, an allocation, another library's operator, or one whose arguments are not plain data."""
    UNSEEN = "unseen"
    """No operator: its output changed since one last wrote it, as it does under a Triton kernel."""
    PROBE = "probe"
    """No operator: its output was probed here."""


class Operator(NamedTuple):
    kind: Kind
    name: str
    source: str | None
    inputs: list[View]
    outputs: list[View]
    """The inputs that it writes to, then its other results."""
    writes: list[int]
    """The positions of those inputs."""
    arguments: dict[str, Any]
    """By name, as JSON. A tensor is `{"tensor": its position among the inputs}`."""
    flags: dict[str, Any]
    """The settings that choose its kernel."""
    is_random: bool = False
    generator: str = ""
    """The state that it draws from, in base64."""


class Origin(NamedTuple):
    """An operator at which a difference begins, or enters what was logged."""

    operator: Operator
    other: Operator
    position: int
    """Counted from the end of either log, so it is negative."""

    @property
    def is_same_call(self) -> bool:
        ours, theirs = ((each.name, os.path.basename(each.source or "")) for each in (self.operator, self.other))
        return ours == theirs

    @property
    def inputs_equal(self) -> bool:
        return self.is_same_call and not _differing(self.operator.inputs, self.other.inputs)

    @property
    def is_arithmetic(self) -> bool:
        """The same call, on equal inputs, gave another result."""
        return self.inputs_equal and self.operator.kind is Kind.COMPUTE and not self.unequal_arguments()

    @property
    def is_unseen(self) -> bool:
        return Kind.UNSEEN in (self.operator.kind, self.other.kind)

    def unequal_layouts(self) -> list[int]:
        """The positions of inputs that have equal values, and other strides or another alignment."""
        return [
            position
            for position, (one, other) in enumerate(zip(self.operator.inputs, self.other.inputs, strict=False))
            if (one.values, one.dtype, one.shape) == (other.values, other.dtype, other.shape)
            and (one.stride, one.misalignment) != (other.stride, other.misalignment)
        ]

    def unequal_arguments(self) -> list[str]:
        """All else that fed it, in words."""
        ours, theirs = (each.arguments | each.flags for each in (self.operator, self.other))
        found = [f"{name} ({ours[name]} against {theirs.get(name)})" for name in ours if ours[name] != theirs.get(name)]
        if _layouts(self.operator) != _layouts(self.other):
            found.append("the layout of its inputs")
        return found if self.operator.generator == self.other.generator else [*found, "the state of its generator"]


def _layouts(operator: Operator) -> list[tuple[object, ...]]:
    return [(view.dtype, view.shape, view.stride, view.device) for view in operator.inputs]


def allocates(operator: str) -> bool:
    """Whether an operator returns memory that nothing has written to."""
    return operator.startswith(("aten.empty", "aten.new_empty"))


def computes(operator: Operator) -> bool:
    """Otherwise it only passes on values that were there: it makes a view, or brings them in from outside torch."""
    is_an_entry = operator.name.startswith(("aten.lift_fresh", "aten.set_"))
    return operator.kind in (Kind.COMPUTE, Kind.OPAQUE) and not is_an_entry


def is_list_wise(operator: str) -> bool:
    """Whether it takes lists with an entry for each parameter, and treats each entry apart."""
    return operator.startswith(("aten._foreach_", "aten._fused_ada", "aten._fused_sgd"))


def is_collective(operator: str) -> bool:
    return "c10d" in operator.partition(".")[0]


def operators_file(folder: Path, rank: int) -> Path:
    return folder / f"operators-{rank}.log"


def target_file(folder: Path, rank: int) -> Path:
    """It exists once that rank's log is whole."""
    return folder / f"target-{rank}.json"


def read_operators(folder: Path, rank: int) -> tuple[list[Operator], View]:
    """A rank's log, and the probe's tensor that it leads to."""
    rows = map(json.loads, operators_file(folder, rank).read_text().splitlines())
    operators = [
        Operator(Kind(kind), name, source, list(map(View._make, inputs)), list(map(View._make, outputs)), *rest)
        for kind, name, source, inputs, outputs, *rest in rows
    ]
    return operators, View(*json.loads(target_file(folder, rank).read_text())["value"])


def _differing(ours: list[View], theirs: list[View]) -> list[View]:
    pairs = zip(ours, theirs, strict=False)
    return [
        one for one, other in pairs if one.digest != other.digest and not (one.values and one.values == other.values)
    ]


def origins(ours: Sequence[Operator], theirs: Sequence[Operator], target: View) -> Iterator[Origin]:
    """Follows a difference back from the probe, so that one which never reaches it is not blamed."""
    pending: list[tuple[int, Origin | None]] = [(target.memory, None)]
    followed = set()
    while pending:
        memory, reader = pending.pop()
        writer = _last_to_differ(ours, theirs, memory, reader.position if reader else 0)
        if not (found := writer or reader) or (found.position, bool(writer)) in followed:
            continue
        followed.add((found.position, bool(writer)))
        causes = _differing(found.operator.inputs, found.other.inputs)
        # lift_fresh brings in values from outside torch.
        if writer and writer.is_same_call and causes and not writer.operator.name.startswith("aten.lift_fresh"):
            pending += [(cause.memory, writer) for cause in reversed(causes)]
        else:
            yield found


def unequal_results(ours: Sequence[Operator], theirs: Sequence[Operator]) -> Iterator[tuple[int, int]]:
    """The positions of calls that are the same in all but their results, wherever in the logs they are.

    A wrong value may have sent one run down another path, and then the logs cannot be read side by side.
    """

    def call(each: Operator) -> str:
        return repr(
            (
                each.name,
                [view.digest for view in each.inputs],
                _layouts(each),
                each.arguments,
                each.flags,
                each.generator,
            )
        )

    positions = {call(each): position for position, each in enumerate(theirs) if each.kind is Kind.COMPUTE}
    for position, each in enumerate(ours):
        if (other := positions.get(call(each))) is not None:
            outputs = zip(each.outputs, theirs[other].outputs, strict=False)
            if any(a.digest and b.digest and a.shape == b.shape and a.digest != b.digest for a, b in outputs):
                yield position, other


def _last_to_differ(ours: Sequence[Operator], theirs: Sequence[Operator], memory: int, before: int) -> Origin | None:
    for position in range(before - 1, -min(len(ours), len(theirs)) - 1, -1):
        one, other = ours[position], theirs[position]
        # A collective writes its output after it has returned, so no digest of that is known.
        written = one.outputs if is_collective(one.name) else _differing(one.outputs, other.outputs)
        if not (found := Origin(one, other, position)).is_same_call or any(view.memory == memory for view in written):
            return found
    return None
