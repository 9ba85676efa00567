"""Logs every operator that torch runs: its line of source, its arguments, and digests of what it read and wrote."""

import base64
import os
from collections import defaultdict
from itertools import count
from operator import attrgetter
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from pairing.hardware.environment import flushes_to_zero
from pairing.operators.arguments import OperatorArguments
from pairing.operators.blocks import MAX_KEPT_BYTES, Block, BlockInput
from pairing.operators.logged import CPU_ALIGNMENT, Kind, Operator, View
from pairing.probe.callers import innermost_line
from pairing.probe.digest import digest
from pairing.probe.dispatch import OperatorMode
from pairing.probe.tensors import dtype_name, unobserved

_TORCH = (os.path.dirname(torch.__file__) + os.sep,)
_FLAGS = (
    "cuda.matmul.fp32_precision",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_fp16_accumulation",
    "cudnn.enabled",
    "cudnn.conv.fp32_precision",
    "mkldnn.enabled",
    "mkldnn.matmul.fp32_precision",
    "mkldnn.conv.fp32_precision",
)

_Place = TypeVar("_Place")


def operators_line() -> str | None:
    """The innermost line outside torch."""
    return innermost_line(_TORCH)


class ForwardPlaces(Generic[_Place]):
    """Gives a backward operator the place, such as the line, of the forward operator that it belongs to."""

    def __init__(self) -> None:
        self._by_node: dict[int, _Place] = {}

    def of_operator(self, here: _Place, *, is_forward: bool = False) -> _Place:
        """A checkpoint's recomputation `is_forward`, though the backward pass runs it."""
        if not is_forward and (node := torch._C._current_autograd_node()):
            return self._by_node.get(node._sequence_nr()) or here
        # Autograd has just made this operator's node, if it needs one.
        self._by_node.setdefault(torch._C._autograd._get_sequence_nr() - 1, here)
        return here


class OperatorLog(OperatorMode):
    """A block's inputs are known only at its end. So one run finds them, and a second, told of them, keeps them."""

    def __init__(self, *, is_on: bool = True, notes_lines: bool = True) -> None:
        super().__init__()
        self.is_on, self._notes_lines = is_on, notes_lines
        self.operators: list[Operator] = []
        self.kept: dict[BlockInput, Tensor] = {}
        """As bytes, on the host."""
        self._to_keep: dict[int, list[BlockInput]] = defaultdict(list)
        self._memories: WeakKeyDictionary[torch.UntypedStorage, int] = WeakKeyDictionary()
        self._numbers = count()
        self._written: dict[int, View] = {}
        self._probed: dict[int, View] = {}
        self._lines = ForwardPlaces[str | None]()

    def keep_inputs_of(self, block: Block) -> None:
        self._to_keep.clear()
        if block.nbytes <= MAX_KEPT_BYTES:
            for each in block.inputs.values():
                self._to_keep[each.position].append(each)

    def note_probe(self, tensor: Tensor) -> None:
        """It takes effect when the storage is next used, since several probes in a row may share one."""
        if self.is_on:
            view = self._view(tensor, is_read=False)
            self._probed[view.memory] = view

    def arrive(self, tensor: Tensor) -> View:
        """Ends the log at a probe's tensor. Call it unobserved."""
        self.is_on = False
        self._note_unseen_write(target := self._view(tensor), self.line())
        return target

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # torch 2.9 adds a detach for each dispatch mode, which would put two runs' logs out of step.
        if not self.is_on or operator is torch.ops.aten.detach.default or torch.utils.data.get_worker_info():
            return operator(*args, **kwargs)
        line = self.line()
        with unobserved():
            call = OperatorArguments(operator, args, kwargs)
            inputs = [self._view(each, is_read=index not in call.unread) for index, each in enumerate(call.tensors)]
            self._before(call.tensors, inputs, line)
            generator = base64.b64encode(call.generator_state()).decode()
        result = operator(*args, **kwargs)
        with unobserved():
            results = call.results_in(result)
            outputs = [self._view(each, is_read=call.is_written(each)) for each in results]
        kind = call.kind(is_view={view.memory for view in outputs} <= {view.memory for view in inputs})
        if kind is not Kind.VIEW:
            for view in outputs:
                self._written[view.memory] = view
        facts = call.writes, call.arguments, kernel_flags(), call.is_random, generator
        self.operators.append(Operator(kind, call.name, line, inputs, outputs, *facts))
        return result

    def _before(self, tensors: list[Tensor], inputs: list[View], line: str | None) -> None:
        for view in inputs:
            self._note_unseen_write(view, line)
            if probed := self._probed.pop(view.memory, None):
                self.operators.append(Operator(Kind.PROBE, "a probe", None, [], [probed], [], {}, {}))
        storages = {view.memory: tensor.untyped_storage() for view, tensor in zip(inputs, tensors, strict=True)}
        for wanted in self._to_keep.get(len(self.operators), ()):
            if (storage := storages.get(wanted.memory)) is not None:
                whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
                self.kept[wanted] = whole[wanted.start : wanted.end].to("cpu", copy=True)

    def _note_unseen_write(self, view: View, line: str | None) -> None:
        """Only a read of just the bytes that were written can show one."""
        if not ((last := self._written.get(view.memory)) and last.digest and view.digest):
            return
        (start, end), is_same_place = view.span, (last.span, last.dtype) == (view.span, view.dtype)
        if is_same_place and last.nbytes == view.nbytes == end - start and last.digest != view.digest:
            self._written[view.memory] = view
            self.operators.append(Operator(Kind.UNSEEN, "an unseen kernel", line, [], [view], [], {}, {}))

    def _view(self, tensor: Tensor, *, is_read: bool = True) -> View:
        if (memory := self._memories.get(storage := tensor.untyped_storage())) is None:
            memory = self._memories[storage] = next(self._numbers)
        layout = list(tensor.shape), list(tensor.stride()), int(tensor.storage_offset()), tensor.element_size()
        skew = storage.data_ptr() % CPU_ALIGNMENT if tensor.is_cpu else 0
        view = View(memory, 0, dtype_name(tensor), *layout, tensor.device.type, skew)
        if not is_read or view.span[1] > len(storage):  # FSDP frees the memory under tensors that it is not using.
            return view
        in_memory = digest_in_memory_order(tensor)
        return view._replace(
            digest=in_memory, values=in_memory if tensor.is_contiguous() else digest(tensor.reshape(-1))
        )

    def line(self) -> str | None:
        """A custom backward pass, or a hook, has a line of its own."""
        if not self._notes_lines:
            return None
        own = torch._C._current_autograd_node() and innermost_line(_TORCH, inside="_engine_run_backward")
        return own or self._lines.of_operator(operators_line())


def digest_in_memory_order(tensor: Tensor) -> int:
    """The same for a dense tensor, its transpose and its reshapes."""
    return digest(tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).reshape(-1))


def kernel_flags() -> dict[str, Any]:
    own = {"threads": torch.get_num_threads(), "flush_denormal": flushes_to_zero()}
    return own | {name: attrgetter(name)(torch.backends) for name in _FLAGS}
