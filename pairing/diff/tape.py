"""Records one step of a script: its operators, and every value that those cannot compute again.

Which probes both sides have is known only at the end of a stage. So nothing is computed here.
"""

import os
import re
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from xxhash import xxh3_64_intdigest

from pairing.diff.entries import Call, Entry, Freed, Given, Operand, Probed, Skipped, Window
from pairing.diff.graph import COMPILED_CODE, Graph, Node, NodeKind
from pairing.diff.precision import is_inexact
from pairing.operators.arguments import OperatorArguments
from pairing.operators.logged import Kind, allocates, is_collective
from pairing.operators.operator_log import ForwardPlaces, operators_line
from pairing.probe.dispatch import LastingMode
from pairing.probe.keys import Phase, Probe
from pairing.probe.parts import is_computed
from pairing.probe.tensors import covers_its_storage, dtype_name, unobserved
from pairing.script.probes.observer import Observer

FROM_AUTOGRAD = Phase.BACKWARD, Phase.GRADIENT
_GIVEN = Phase.INIT, Phase.INPUT
_CHOOSES = re.compile(r"aten\.(topk|sort|kthvalue|arg(max|min)|[gl][te]\.|(max|min)\.dim|(adaptive_)?max_pool\dd)")
_MOVES = re.compile(r"^fsdp\.|c10d.*(gather|broadcast|all_?to_?all|wait_tensor)")
_NOT_SHOWN = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "generator", "size"}
_LONGEST_TEXT = 120
# A data set is one large storage, and a batch a small part of it.
_SMALL_PART = 4


class Label(NamedTuple):
    """What a probe is of."""

    modules: tuple[str, ...]
    words: str
    is_optional: bool = False
    is_taken_over: bool = False


class _Arguments(OperatorArguments):
    def _parts(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """Rotary embeddings may be complex, and those tensors stay whole."""
        whole = super()._parts
        return [part for each in tensors for part in ([each] if each.is_complex() else whole([each]))]


@dataclass
class _Memory:
    number: int
    is_activation: bool
    writer: int | None = None
    holds: tuple[torch.dtype, int] | None = None
    """The type and bytes of its contents, while the tape can compute those."""
    is_allocation: bool = False


class Tape(LastingMode, Observer):
    """`modules` gives the calls that this thread is inside. `on_discrete` is told of each draw and each choice."""

    def __init__(
        self,
        modules: Callable[[], tuple[str, ...]],
        on_discrete: Callable[[str, Tensor], None],
        on_copy: Callable[[int], None],
    ) -> None:
        super().__init__()
        self.is_on = self.has_compiled_code = False
        self._modules, self._on_discrete, self._on_copy = modules, on_discrete, on_copy
        self._numbers = count()
        self._ever_probed: WeakKeyDictionary[torch.UntypedStorage, str] = WeakKeyDictionary()
        """With its name, if it is a weight."""
        self.begin_step()

    def begin_step(self) -> None:
        self.graph, self.entries = Graph(), deque[Entry]()
        self._memories: WeakKeyDictionary[torch.UntypedStorage, _Memory] = WeakKeyDictionary()
        self._places = ForwardPlaces[tuple[str | None, tuple[str, ...]]]()
        self._bytes = 0

    def on_unseen_code(self) -> None:
        self.has_compiled_code = os.environ.get("TORCHDYNAMO_DISABLE") != "1"

    def on_abandon(self) -> None:
        self.is_on = False
        self.leave()

    def copy(self, tensor: Tensor) -> Tensor:
        self._bytes += tensor.nbytes
        self._on_copy(self._bytes)
        return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)

    def is_unprobed_activation(self, tensor: Tensor) -> bool:
        memory = self._memories.get(tensor.untyped_storage())
        if not (memory and memory.is_activation and memory.writer is not None and tensor.is_floating_point()):
            return False
        return self.graph.nodes[memory.writer].kind not in (NodeKind.PROBE, NodeKind.WEIGHT)

    def may_have_written(self, tensor: Tensor) -> bool:
        """In this step."""
        memory = self._memories.get(tensor.untyped_storage())
        return self.has_compiled_code or bool(memory and self._is_computed(memory))

    def duplicate(self, gradient: Tensor) -> Tensor:
        """Autograd hands one gradient to several nodes, and only one of them is to get the reference's."""
        if (memory := self._memory_of(gradient)).writer is None:
            self._note_unseen_write(memory)
        copy: Tensor = self.run(torch.ops.aten.clone.default, (gradient,), {})
        self.graph.nodes[-1] = self.graph.nodes[-1]._replace(kind=NodeKind.DUPLICATE)
        return copy

    def note_probe(self, probe: Probe, label: Label, tensor: Tensor, own: Tensor, right: Tensor) -> None:
        """Call it unobserved, and before the tensor is overwritten."""
        self.is_on, phase, storage = True, probe.key.phase, tensor.untyped_storage()
        memory = self._memory_of(tensor)
        may_be_compiled = self.has_compiled_code and phase not in _GIVEN
        is_from_nowhere = memory.writer is None and is_computed(tensor)
        if is_from_nowhere or (may_be_compiled and not self._is_computed(memory)):
            self._note_unseen_write(memory)
        is_followed = self._is_computed(memory) and (is_inexact(tensor) or memory.holds)
        window = self._operand(tensor) if is_followed else None
        is_made_earlier = phase in _GIVEN and window is None
        window = window if isinstance(window, Window) else None
        self.entries.append(Probed(probe.ordinal, window, own, right, is_made_earlier))
        node = Node(
            NodeKind.PROBE,
            label.words,
            operators_line(),
            label.modules,
            () if memory.writer is None else (memory.writer,),
            is_backward=phase in FROM_AUTOGRAD,
            ordinal=probe.ordinal,
            is_optional=label.is_optional,
            is_taken_over=label.is_taken_over,
            is_partial=not covers_its_storage(tensor),
        )
        memory.writer = self.graph.add(node)
        memory.is_activation |= is_inexact(tensor)
        if is_inexact(tensor):
            self._ever_probed.setdefault(storage, probe.key.site if phase is Phase.INIT else "")

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not (self.is_on and isinstance(operator, torch._ops.OpOverload)):
            return operator(*args, **kwargs)
        line, modules, is_backward = self._place()
        if operator.is_view or torch.Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs)
        with unobserved():
            call = _Arguments(operator, args, kwargs)
            node = self._node_of(call)._replace(line=line, modules=modules, is_backward=is_backward)
            writes_numbers = any(is_inexact(call.tensors[index]) for index in call.writes)
            inputs = self._operands(call) if writes_numbers and node.kind is NodeKind.COMPUTE else None
        result = operator(*args, **kwargs)
        with unobserved():
            outputs = call.results_in(result)
            storages = {id(each.untyped_storage()) for each in call.tensors}
            if call.writes or any(id(each.untyped_storage()) not in storages for each in outputs):
                self._record(operator, call, node, inputs, outputs)
                for each in _discrete(call, node, outputs):
                    self._on_discrete(node.name, each)
        return result

    def _place(self) -> tuple[str | None, tuple[str, ...], bool]:
        """A checkpoint's recomputation is a forward pass, though the backward one runs it."""
        line, modules, node = operators_line(), self._modules(), torch._C._current_autograd_node()
        forward_line, forward_modules = self._places.of_operator((line, modules), is_forward=bool(modules))
        is_backward = node is not None and not modules
        return line if isinstance(node, BackwardCFunction) else forward_line, forward_modules, is_backward

    def _node_of(self, call: _Arguments) -> Node:
        memories = list(map(self._memory_of, call.tensors))
        read = [each for index, each in enumerate(memories) if index not in call.unread]
        is_table, state = not any(each.is_activation for each in read), call.generator_state()
        kind = NodeKind.COLLECTIVE if self._communicates(call, memories) else NodeKind.COMPUTE
        if kind is NodeKind.COMPUTE and not allocates(call.name):
            if call.kind(is_view=False) is Kind.OPAQUE or (state and not is_table):
                kind = NodeKind.OPAQUE
            elif _CHOOSES.match(call.name) and not is_table:
                kind = NodeKind.CHOICE
        return Node(kind, _text_of(call), is_table=is_table, draws=xxh3_64_intdigest(state) if state else 0)

    def _communicates(self, call: _Arguments, memories: list[_Memory]) -> bool:
        """FSDP packs its tensors with operators of its own, and gloo delivers some results by a copy."""
        if call.name.startswith("aten.copy_") and len(memories) == 2 and (writer := memories[0].writer) is not None:
            return self.graph.nodes[writer].kind is NodeKind.COLLECTIVE and memories[1].writer is None
        return is_collective(call.name) or call.name.startswith("fsdp.")

    def _record(
        self, operator: Any, call: _Arguments, node: Node, inputs: list[Operand] | None, outputs: list[Tensor]
    ) -> None:
        is_run_again = self._can_run_again(call, node, inputs, outputs)
        if is_run_again and inputs is None:
            inputs = self._operands(call)
        read, written = (list(map(self._memory_of, tensors)) for tensors in (call.tensors, outputs))
        parents = {each.writer for each in read if each.writer is not None}
        dtype = next((dtype_name(each) for each in outputs if each.is_floating_point()), "")
        number = self.graph.add(node._replace(parents=tuple(parents), dtype=dtype))
        if node.kind in (NodeKind.COLLECTIVE, NodeKind.OPAQUE) or (node.draws and "bernoulli" not in call.name):
            inexact = ((each, x) for each, x in zip(read, call.tensors, strict=True) if x.is_floating_point())
            known = [Window.of(each.number, x) if _holds(each, x) else each.number for each, x in inexact]
            self.entries.append(Skipped(known, [each.number for each in written], bool(_MOVES.search(call.name))))
        for position, (memory, output) in enumerate(zip(written, outputs, strict=True)):
            memory.writer, memory.is_allocation = number, allocates(call.name)
            memory.is_activation |= not node.is_table
            if not (is_run_again and (is_inexact(output) or node.kind is NodeKind.CHOICE)):
                memory.holds = None
            elif position >= len(call.writes):
                memory.holds = _contents_of(output)
        if is_run_again and inputs is not None:
            windows = [
                Window.of(each.number, x) if _holds(each, x) else None for each, x in zip(written, outputs, strict=True)
            ]
            choices = {at: self.copy(x) for at, x in enumerate(outputs) if windows[at] and not is_inexact(x)}
            description = {"arguments": call.arguments, "writes": call.writes, "generator": ""}
            self.entries.append(Call(number, operator, description, inputs, windows, node.is_table, choices))

    def _can_run_again(self, call: _Arguments, node: Node, inputs: list[Operand] | None, outputs: list[Tensor]) -> bool:
        if node.kind is NodeKind.CHOICE:
            return not call.writes
        if node.kind is not NodeKind.COMPUTE or node.draws or allocates(call.name):
            return False
        if call.writes:  # An `out=` tensor may have been resized.
            written = ((inputs[index], call.tensors[index]) for index in call.writes if inputs)
            return bool(inputs) and all(
                isinstance(was, Window) and was == Window.of(was.memory, now) for was, now in written if is_inexact(now)
            )
        size = sum(each.nbytes for each in outputs if is_inexact(each))
        picks_a_batch = node.is_table and any(each.nbytes > _SMALL_PART * size for each in call.tensors)
        return bool(size) and not picks_a_batch

    def _operands(self, call: _Arguments) -> list[Operand]:
        for index, tensor in enumerate(call.tensors):
            memory = self._memory_of(tensor)
            is_unwritten = memory.is_allocation and index not in call.unread and index not in call.writes
            is_new = memory.writer is None and tensor.untyped_storage() not in self._ever_probed
            if is_unwritten or (is_new and is_inexact(tensor) and (self.has_compiled_code or is_computed(tensor))):
                self._note_unseen_write(memory)
        return [self._operand(each, is_written=index in call.writes) for index, each in enumerate(call.tensors)]

    def _operand(self, tensor: Tensor, *, is_written: bool = False) -> Operand:
        memory, storage = self._memory_of(tensor), tensor.untyped_storage()
        if not _holds(memory, tensor):
            is_a_batch = not (is_written or self._is_computed(memory)) and tensor.nbytes * _SMALL_PART < len(storage)
            is_reinterpreted = memory.holds and memory.holds[1] == len(storage)
            if not is_inexact(tensor) or is_a_batch or (is_reinterpreted and not is_written):
                return self.copy(tensor)
            whole = torch.empty(0, dtype=tensor.dtype.to_real(), device=storage.device).set_(storage)
            self.entries.append(Given(memory.number, self.copy(whole)))
            memory.holds = _contents_of(tensor)
        return Window.of(memory.number, tensor)

    def _memory_of(self, tensor: Tensor) -> _Memory:
        if (memory := self._memories.get(storage := tensor.untyped_storage())) is None:
            name = self._ever_probed.get(storage)
            writer = self.graph.add(Node(NodeKind.WEIGHT, name)) if name else None
            memory = self._memories[storage] = _Memory(next(self._numbers), name is not None, writer)
            weakref.finalize(memory, self.entries.append, Freed(memory.number)).atexit = False
        memory.is_activation |= tensor.requires_grad
        return memory

    def _is_computed(self, memory: _Memory) -> bool:
        """In this step, by an operator."""
        writer = memory.writer
        while writer is not None and (node := self.graph.nodes[writer]).kind is NodeKind.PROBE:
            writer = node.parents[0] if node.parents else None
        return writer is not None and self.graph.nodes[writer].kind is not NodeKind.WEIGHT

    def _note_unseen_write(self, memory: _Memory) -> None:
        by = COMPILED_CODE if self.has_compiled_code else "a kernel that torch does not see"
        memory.writer = self.graph.add(Node(NodeKind.OPAQUE, by, operators_line(), self._modules()))
        memory.holds, memory.is_allocation, memory.is_activation = None, False, True
        self.entries.append(Skipped([], [memory.number]))


def _contents_of(tensor: Tensor) -> tuple[torch.dtype, int]:
    return tensor.dtype.to_real(), len(tensor.untyped_storage())


def _holds(memory: _Memory, tensor: Tensor) -> bool:
    return memory.holds == _contents_of(tensor)


def _discrete(call: _Arguments, node: Node, outputs: list[Tensor]) -> list[Tensor]:
    """What the suspect may take from the reference. In another order, values would no longer fit their indices."""
    if node.kind is NodeKind.CHOICE and call.arguments.get("sorted", True):
        return [each for each in outputs if not is_inexact(each)]
    reads_no_tensor = len(call.unread) == len(call.tensors)  # A probability in a tensor would go uncompared.
    return outputs if node.draws and node.kind is NodeKind.COMPUTE and reads_no_tensor else []


def _text_of(call: _Arguments) -> str:
    def shown(value: object) -> str:
        if isinstance(value, list):
            parts = list(dict.fromkeys(filter(None, map(shown, value))))
            return f"[{', '.join(parts)}]" if parts else ""
        if isinstance(value, dict):
            return str(value.get("float") or value.get("torch") or "")
        return "" if value is None else f"{value:.9g}" if isinstance(value, float) else str(value)

    hidden = _NOT_SHOWN - {"dtype"} if call.name.startswith("aten._to_copy") else _NOT_SHOWN
    given = (
        f"{name}={text}" for name, value in call.arguments.items() if name not in hidden and (text := shown(value))
    )
    return f"{call.name.rpartition('.')[0].removesuffix('_')}({', '.join(given)[:_LONGEST_TEXT]})"
