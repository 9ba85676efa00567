"""One call of an operator as data: its arguments, and which of its tensors it reads and writes."""

import math
import re
from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pairing.hardware.gpus import gpu_module, is_gpu
from pairing.operators.logged import Kind, allocates, is_collective
from pairing.probe.dispatch import lacks_dropout
from pairing.probe.parts import plain_parts, tensors_in
from pairing.probe.tensors import memory_of

_IGNORES_ITS_FIRST = re.compile(r"aten\.(copy_|fill_|zero_|new_\w+|\w+_like)\.|c10d\.(recv|alltoall)")
_SEEDS = ("philox_seed", "philox_offset", "rng_state", "unused")
_UNDECLARED_WRITES = ("running_mean", "running_var")


class _Schema(NamedTuple):
    name: str
    is_random: bool
    takes_dropout: bool
    names: list[str]
    written: set[str]
    unread: set[str]


@cache
def _schema_of(operator: Any) -> _Schema:
    name, arguments = str(operator), operator._schema.arguments
    is_random, changes_a_view = (
        tag in operator.tags for tag in (torch.Tag.nondeterministic_seeded, torch.Tag.inplace_view)
    )
    names, written, unread = [each.name for each in arguments], set(), set()
    for place, argument in enumerate(arguments):
        is_written = bool(argument.alias_info and argument.alias_info.is_write) and not changes_a_view
        if is_written or argument.name in _UNDECLARED_WRITES or (place == 0 and name.startswith("c10d.")):
            written.add(argument.name)
        is_refilled = place == 0 and (_IGNORES_ITS_FIRST.match(name) or (is_random and is_written))
        if argument.is_out or argument.name.startswith("output_tensor") or is_refilled:
            unread.add(argument.name)
    return _Schema(name, is_random, "dropout_p" in names, names, written, unread)


class OperatorArguments:
    """Make it unobserved."""

    def __init__(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.name, self.is_random, takes_dropout, names, written, unread = _schema_of(operator)
        self.tensors: list[Tensor] = []
        self.writes: list[int] = []
        self.unread: set[int] = set()
        self.arguments: dict[str, Any] = {}
        self.objects: list[object] = []
        """The arguments that JSON cannot hold."""
        self._is_repeatable = self.name.startswith("aten.") and not self.name.startswith("aten.lift_fresh")
        self._given = dict(zip(names, args, strict=False)) | kwargs
        self._lacks_dropout = takes_dropout and lacks_dropout(operator, args, kwargs)
        for name in filter(self._given.__contains__, names):
            first = len(self.tensors)
            self.arguments[name] = self._encode(self._given[name])
            if name in written:
                self.writes += range(first, len(self.tensors))
            if name in unread or (self._lacks_dropout and name in _SEEDS):
                self.unread.update(range(first, len(self.tensors)))

    def kind(self, *, is_view: bool) -> Kind:
        if not self._is_repeatable or allocates(self.name):
            return Kind.OPAQUE
        return Kind.VIEW if is_view and not self.writes else Kind.COMPUTE

    def results_in(self, result: object) -> list[Tensor]:
        written = [self.tensors[index] for index in self.writes]
        places = {(id(each.untyped_storage()), each.storage_offset()) for each in written}
        parts = self._parts(tensors_in(result))
        return written + [each for each in parts if (id(each.untyped_storage()), each.storage_offset()) not in places]

    def is_written(self, output: Tensor) -> bool:
        """Not a collective's, which is still under way; nor a seed that nothing drew; nor a kernel's workspace."""
        is_workspace = output.dtype is torch.uint8 and re.search("rnn|batch_norm", self.name)
        return not (
            is_collective(self.name) or is_workspace or (self._lacks_dropout and not output.is_floating_point())
        )

    def generator_state(self) -> bytes:
        if not self.is_random or self._lacks_dropout:
            return b""
        device = torch.device(self._given.get("device") or (self.tensors[0].device if self.tensors else "cpu"))
        if generator := self._given.get("generator"):
            state = generator.get_state()
        else:
            state = gpu_module().get_rng_state(device) if is_gpu(device.type) else torch.get_rng_state()
        return bytes(memory_of(state))

    def _parts(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        found = []
        for tensor in tensors:
            parts = plain_parts(tensor)
            if len(parts) != 1 or parts[0] is not tensor:
                is_plain = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_neg())
                self._is_repeatable &= is_plain and [part.dtype for part in parts] == [tensor.dtype]
            found += parts
        return found

    def _encode(self, value: object) -> Any:
        match value:
            case Tensor():
                self.tensors += self._parts([value])
                return {"tensor": len(self.tensors) - 1}
            case list() | tuple():
                return [self._encode(each) for each in value]
            case float() if not math.isfinite(value):
                return {"float": str(value)}
            case None | int() | float() | str():
                return value
            case torch.dtype() | torch.layout() | torch.memory_format():
                return {"torch": str(value).removeprefix("torch.")}
            case torch.device():
                return {"device": value.type}
        if not isinstance(value, torch.Generator):  # Its state is given to the default one.
            self._is_repeatable = False
            self.objects.append(value)
        return None
