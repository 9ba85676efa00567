"""Finds the precision that a script declares: its weights' type, autocast, and torch's flags for TF32."""

from collections import Counter
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from pairing.diff.graph import Graph
from pairing.diff.honest import MULTIPLIES
from pairing.diff.precision import Declared, coarsest
from pairing.operators.operator_log import kernel_flags
from pairing.probe.tensors import dtype_name

_FLAGS = {
    "cpu": {"matmul": "mkldnn.matmul.fp32_precision", "conv": "mkldnn.conv.fp32_precision"},
    "cuda": {"matmul": "cuda.matmul.fp32_precision", "conv": "cudnn.conv.fp32_precision"},
}
_HALVES = ("bfloat16", "float16")


class Declaring:
    def __init__(self) -> None:
        self._stored: Counter[torch.dtype] = Counter()
        self._in_use: Counter[torch.dtype] = Counter()
        """FSDP gives a module its weights in another type than it stores them in."""
        self._autocast: str | None = None
        self._factors: dict[str, str] = {}

    def note_weight(self, weight: Tensor) -> None:
        _count(self._stored, [weight])

    def note_call(self, module: nn.Module | None, inputs: Iterable[Tensor], *, is_outermost: bool) -> None:
        _count(self._in_use, weights := [] if module is None else list(module.parameters(recurse=False)))
        for kind in {each.device.type for each in (*inputs, *weights)} - {"meta"}:
            if torch.is_autocast_enabled(kind):
                self._autocast = dtype_name(torch.get_autocast_dtype(kind))
            if is_outermost or weights:
                flags = kernel_flags()
                chosen = ((name, flags[flag]) for name, flag in _FLAGS.get(kind, {}).items())
                self._factors |= {name: to for name, to in chosen if to in ("tf32", "bf16")}

    def declared(self, compiled: Graph | None) -> Declared:
        """Autocast inside `compiled` code shows only in the type of its matmuls."""
        usual = [types.most_common(1)[0][0] for types in (self._stored, self._in_use) if types]
        weights = dtype_name(coarsest(*usual or [torch.float32]))
        nodes = (each for each in (compiled.nodes if compiled else ()) if each.dtype in _HALVES)
        inner = next((each.dtype for each in nodes if MULTIPLIES.fullmatch(each.name.removeprefix("aten."))), None)
        return Declared(weights=weights, autocast=self._autocast or inner, factors=self._factors)


def _count(types: Counter[torch.dtype], weights: Iterable[Tensor]) -> None:
    for each in weights:
        if each.is_floating_point() and each.element_size() > 1:
            types[each.dtype] += each.numel()
