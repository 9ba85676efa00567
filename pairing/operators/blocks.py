"""A block: the operators that a probe's tensor was computed by, back to tensors that were probed before it."""

from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from pairing.operators.logged import Kind, Operator, View, is_list_wise

MAX_KEPT_BYTES = 2 << 30
"""Of a block's inputs, and of one operator's tensors."""
ALIGNMENT = 256
"""In bytes. Kernels are chosen by how their operands are aligned, up to this."""


class BlockInput(NamedTuple):
    """Bytes of a storage, as they are just before the block first uses them."""

    position: int
    """Of that operator, in the log."""
    memory: int
    start: int
    end: int
    device: str


class Block(NamedTuple):
    """Memory is numbered afresh here. A storage gets another number wherever something outside the block wrote it."""

    operators: list[Operator]
    target: View
    inputs: dict[int, BlockInput]

    @property
    def nbytes(self) -> int:
        return sum(each.end - each.start for each in self.inputs.values())

    @property
    def computing(self) -> list[int]:
        """The positions of the operators that can be run again."""
        return [position for position, each in enumerate(self.operators) if each.kind is Kind.COMPUTE]


def block_file(folder: Path, rank: int) -> Path:
    """Each of its inputs lies beside it, with the number of its memory for a suffix."""
    return folder / f"block-{rank}.json"


def block_of(log: Sequence[Operator], target: View) -> Block:
    """If it is too large, an optimizer's operators are cut down to the parameters that lead to the probe."""
    whole = _slice(log, target, narrow=False)
    return whole if whole.nbytes <= MAX_KEPT_BYTES else _slice(log, target, narrow=True)


def _slice(log: Sequence[Operator], target: View, *, narrow: bool) -> Block:
    needed: dict[int, int] = defaultdict(count().__next__)
    """By the log's number for a storage: the block's."""
    reads: dict[int, list[View]] = defaultdict(list)
    block = Block([], target._replace(memory=needed[target.memory]), {})
    reads[block.target.memory].append(target)

    for position, operator in reversed(list(enumerate(log))):
        if not any(view.memory in needed for view in operator.outputs):
            continue
        if narrow and is_list_wise(operator.name):
            operator = _narrowed(operator, needed)
        outputs = [view._replace(memory=needed[view.memory]) for view in operator.outputs]
        # What it updates in place lives on from before it. Anything else begins here.
        num_updated = {Kind.COMPUTE: len(operator.writes), Kind.VIEW: len(outputs)}.get(operator.kind, 0)
        for index in range(num_updated, len(outputs)):
            needed.pop(operator.outputs[index].memory, None)
            if operator.kind is Kind.COMPUTE:
                block.inputs.pop(outputs[index].memory, None)
                outputs[index] = _as_read(outputs[index], reads[outputs[index].memory])
        inputs = [view._replace(memory=needed[view.memory]) for view in operator.inputs]
        if operator.kind is not Kind.VIEW:
            for view, logged in zip(inputs, operator.inputs, strict=True):
                reads[view.memory].append(view)
                if operator.kind is Kind.COMPUTE:
                    block.inputs[view.memory] = _widened(block.inputs.get(view.memory), position, logged)
        if operator.kind is not Kind.PROBE:
            block.operators.append(operator._replace(inputs=inputs, outputs=outputs))
    block.operators.reverse()
    return block


def _as_read(output: View, reads: list[View]) -> View:
    """Kernels leave some outputs unwritten, and pad others. Only what is read counts."""
    if not any(view.digest for view in reads):
        return output._replace(digest=0)
    first = reads[0]
    is_leading_part = (first.dtype, first.stride, first.offset) == (output.dtype, output.stride, output.offset)
    return (
        first if is_leading_part and all(view == first for view in reads) and first.nbytes < output.nbytes else output
    )


def _widened(so_far: BlockInput | None, position: int, view: View) -> BlockInput:
    start, end = view.span
    if so_far:
        start, end = min(start, so_far.start), max(end, so_far.end)
    return BlockInput(position, view.memory, start - start % ALIGNMENT, end, view.device)


def _narrowed(operator: Operator, needed: Container[int]) -> Operator:
    """Its lists have an entry for each parameter, and its outputs are whole lists, one after another."""
    length = len(next(iter(operator.arguments.values())))
    wanted = sorted({index % length for index, view in enumerate(operator.outputs) if view.memory in needed})
    arguments = {
        name: [value[index] for index in wanted] if isinstance(value, list) and len(value) == length else value
        for name, value in operator.arguments.items()
    }
    kept: dict[int, int] = defaultdict(count().__next__)
    return operator._replace(
        arguments=_renumbered(arguments, kept.__getitem__),
        inputs=[operator.inputs[index] for index in kept],
        outputs=[view for index, view in enumerate(operator.outputs) if index % length in wanted],
        writes=[kept[index] for index in operator.writes if index in kept],
    )


def _renumbered(value: Any, renumber: Callable[[int], int]) -> Any:
    if isinstance(value, dict):
        is_tensor = isinstance(value.get("tensor"), int) and len(value) == 1
        return {name: renumber(each) if is_tensor else _renumbered(each, renumber) for name, each in value.items()}
    return [_renumbered(each, renumber) for each in value] if isinstance(value, list) else value
