"""Logs every operator on the way to one probe, with its line of source, and keeps that probe's tensor."""

import json
import os
import sys
import sysconfig
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import pairing
from pairing.attach.options import AttachOptions
from pairing.attach.tensors import plain_parts, tensors_in, unobserved
from pairing.compare.operators import OPERATORS_FILE, TARGET_FILE, Operator, Value, allocates
from pairing.probe.difference import TensorDiff
from pairing.probe.digest import digest
from pairing.probe.tensors import memory_of

_TENSOR_FILE = "tensor.bin"
# Up to this step it logs from the start of the process, where the data and the model were made.
_FROM_THE_START = 5
_NOT_THE_USERS = tuple(os.path.dirname(module.__file__ or "") + os.sep for module in (torch, pairing))
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def _innermost_user_line() -> str | None:
    frame: FrameType | None = sys._getframe()
    while frame:
        name = frame.f_code.co_filename
        is_standard = name.startswith((_STANDARD_LIBRARY, "<frozen")) and "site-packages" not in name
        if not (name.startswith(_NOT_THE_USERS) or is_standard):
            return f"{name.removeprefix(os.getcwd() + os.sep)}:{frame.f_lineno}"
        frame = frame.f_back
    return None


def _values(found: object) -> list[Value]:
    with unobserved():
        parts = [part for tensor in tensors_in(found) for part in plain_parts(tensor)]
        return [Value(part.untyped_storage().data_ptr(), digest(part)) for part in parts]


class OperatorMode(TorchDispatchMode):
    """Sees each operator that torch runs. That is slow, so it is for diagnostic reruns only."""

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # A DTensor, say. It comes back here as operators on its local part.
        return self.run(func, args, kwargs or {})

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first operator imports torch._dynamo, perhaps in the midst of an import.


class OperatorTrace(OperatorMode):
    def __init__(self, options: AttachOptions) -> None:
        super().__init__()
        self.is_on = options.trace_to[2] <= _FROM_THE_START
        self._folder, self._against = Path(options.folder), options.measure_against
        self._forward_lines: dict[int, str | None] = {}
        self._log: list[str] = []

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.is_on or torch.utils.data.get_worker_info():
            return operator(*args, **kwargs)
        name = str(operator)
        ignores_first = allocates(name) or name.startswith(("aten.copy_", "aten.fill_", "aten.zero_"))
        inputs = _values([args[ignores_first:], {key: value for key, value in kwargs.items() if key != "out"}])
        result = operator(*args, **kwargs)
        if node := torch._C._current_autograd_node():
            line = self._forward_lines.get(node._sequence_nr()) or _innermost_user_line()
        else:
            line = _innermost_user_line()
            # Autograd has just made this operator's node, if it needs one.
            self._forward_lines.setdefault(torch._C._autograd._get_sequence_nr() - 1, line)
        is_random = torch.Tag.nondeterministic_seeded in operator.tags
        outputs = _values(args[0] if result is None and args else result)
        self._log.append(json.dumps(Operator(name, line, is_random, inputs, outputs)))
        return result

    def arrive(self, tensor: Tensor) -> None:
        self.is_on = False
        dense = tensor.cpu().contiguous()
        target: dict[str, object] = {"value": _values(tensor)[0]}
        (self._folder / OPERATORS_FILE).write_text("\n".join(self._log))
        if not self._against:
            (self._folder / _TENSOR_FILE).write_bytes(memory_of(dense))
        elif (path := Path(self._against, _TENSOR_FILE)).exists() and path.stat().st_size == dense.nbytes:
            earlier = torch.empty_like(dense)
            memory_of(earlier)[:] = path.read_bytes()
            target["difference"] = TensorDiff(earlier, dense).describe()
        (partial := self._folder / "target.partial").write_text(json.dumps(target))
        partial.replace(self._folder / TARGET_FILE)  # The launcher ends the command as soon as this exists.
