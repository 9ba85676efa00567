"""A checksum of any Python value, which is the same in two runs if the value is. Of a large one it takes a sample."""

import math
import random
import sys
import zlib
from collections import deque
from collections.abc import Callable, Collection
from enum import Enum
from itertools import islice
from pathlib import PurePath
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any
from weakref import finalize

from pairing.probe.callers import is_users
from pairing.script.lines.visits import Kind, Read

_MOST_ITEMS, _MOST_ELEMENTS, _DEEPEST, _MOST_CHANGES = 1000, 1 << 18, 6, 3
_SCALARS = (type(None), bool, int, float, complex, range, slice, Enum)
_WHICH_HOLD_NO_DATA = (ModuleType, type, FunctionType)
_ARRAYS = {
    "torch": ["Tensor"],
    "numpy": ["ndarray", "generic"],
    "pandas": ["DataFrame", "Series"],
    "PIL.Image": ["Image"],
}


class Fingerprints:
    def __init__(self, launch_folder: str) -> None:
        self.of_tensor: Callable[[Any], object] | None = None
        """There is none until torch has been imported."""
        self._folder = launch_folder
        self._changed_in: dict[int, list[int]] = {}
        self._made_from: dict[int, str] = {}
        self._kept: list[object] = []

    def of(self, value: object) -> Read | None:
        """None for code, and for a value that cannot be read."""
        if isinstance(value, _WHICH_HOLD_NO_DATA):
            return None
        changes: list[int] = []
        try:
            summary = repr(self._summary(value, _MOST_ITEMS, 0, changes)).replace(self._folder, "")
        except Exception:  # Another thread may be changing it, and a tensor may have no values.
            return None
        checksum = zlib.crc32(summary.encode(errors="replace"))
        return Read(f"{_kind_of(value)}{checksum:x}", sorted(set(changes))[-_MOST_CHANGES:])

    def note_change(self, value: object, visit: int) -> None:
        self._changed_in[id(value)] = [*self._changed_in.get(id(value), ())[1 - _MOST_CHANGES :], visit]

    def note_new(self, value: object, made_from: str) -> None:
        """A library's object holds timers and locks beside its data. So it stands for what it was made from."""
        parts = value if isinstance(value, list | tuple | dict) and len(value) <= _MOST_ITEMS else ()
        for number, each in enumerate((value, *parts)):
            if id(each) not in self._made_from and type(each).__weakrefoffset__ and _kind_of(each) is Kind.OPAQUE:
                self._made_from[id(each)] = f"{made_from} {number}"
                finalize(each, self._made_from.pop, id(each), None).atexit = False

    def note_call(self, value: object, given: str) -> None:
        """A method that is called for its effect may keep what it was given."""
        if id(value) not in self._made_from:
            self._kept.append(value)  # So that nothing else gets its id.
        self._made_from[id(value)] = f"{zlib.crc32(f'{self._made_from.get(id(value))} {given}'.encode())}"

    def _summary(self, value: Any, most: int, depth: int, changes: list[int]) -> object:
        if isinstance(value, _SCALARS):
            return hex(value) if type(value) is int else value
        if isinstance(value, str | bytes | bytearray):
            return value[:_MOST_ELEMENTS]
        changes += self._changed_in.get(id(value), ())
        if isinstance(value, PurePath):
            return str(value)
        if depth and _is_a(value, "torch.nn", "Parameter"):  # It is probed, and a model has many.
            return None
        if (numbers := self._numbers_in(value)) is not None:
            return numbers
        if depth == _DEEPEST or not most or (parts := _parts_of(value)) is None:
            return type(value).__name__, self._made_from.get(id(value))
        if is_a_set := isinstance(value, set | frozenset):  # Its order matters only where it is iterated.
            parts = parts if len(parts) <= _MOST_ITEMS else ()
        sample = list(islice(parts, 0, None, 1 if is_a_set else math.ceil(len(parts) / most) or 1))
        summaries = [self._summary(each, max(most // len(sample), 4), depth + 1, changes) for each in sample]
        return len(parts), sorted(map(repr, summaries)) if is_a_set else summaries

    def _numbers_in(self, value: Any) -> object:
        """Of an array, a table or a generator."""
        if self.of_tensor and _is_a(value, "torch", "Tensor"):
            return self.of_tensor(value)
        if self.of_tensor and _is_a(value, "torch", "Generator"):
            return self.of_tensor(value.get_state())
        if _is_a(value, "numpy", "ndarray", "generic"):
            sample = thinned(value)
            return repr(sample.tolist()) if value.dtype.hasobject else (value.shape, zlib.crc32(sample.tobytes()))
        if _is_a(value, "pandas", "DataFrame", "Series"):
            return self._numbers_in(value.iloc[:: math.ceil(len(value) / _MOST_ITEMS) or 1].to_numpy())
        if _is_a(value, "PIL.Image", "Image") and getattr(value, "fp", None) is None:
            return zlib.crc32(value.tobytes())
        if _is_a(value, "numpy.random", "Generator"):
            return repr(value.bit_generator.state)
        if _is_a(value, "numpy.random", "RandomState"):
            return [self._numbers_in(each) or each for each in value.get_state()]
        return hash(value.getstate()[1]) if type(value) is random.Random else None


def thinned(array: Any) -> Any:
    """Every so many rows or columns of a large array or tensor."""
    while (excess := math.prod(array.shape) / _MOST_ELEMENTS) > 1:
        longest = max(range(array.ndim), key=array.shape.__getitem__)
        array = array[(*[slice(None)] * longest, slice(None, None, math.ceil(excess)))]
    return array


def _is_a(value: object, module: str, *names: str) -> bool:
    """Without importing anything."""
    loaded = vars(sys.modules[module]) if module in sys.modules else {}
    return any(name in loaded and issubclass(type(value), loaded[name]) for name in names)


def _kind_of(value: object) -> Kind:
    if isinstance(value, set | frozenset):
        return Kind.SET
    if _is_a(value, "numpy.random", "Generator", "RandomState") or _is_a(value, "torch", "Generator"):
        return Kind.GENERATOR
    if _is_a(value, "torch.nn", "Module"):
        return Kind.MODULE
    if _is_a(value, "torch.optim", "Optimizer"):
        return Kind.OPTIMIZER
    if isinstance(value, random.Random):
        return Kind.GENERATOR
    is_an_array = any(_is_a(value, module, *names) for module, names in _ARRAYS.items())
    is_plain = isinstance(value, (*_SCALARS, *_WHICH_HOLD_NO_DATA, str, bytes, bytearray, PurePath)) or is_an_array
    return Kind.DATA if is_plain or _parts_of(value) is not None else Kind.OPAQUE


def _parts_of(value: Any) -> Collection[object] | None:
    """Of a model, only its settings: its tensors are probed."""
    if isinstance(value, list | tuple | set | frozenset | deque):
        return value
    if isinstance(value, dict):
        return dict.items(value)
    if _is_a(value, "torch.optim", "Optimizer"):
        return list(value.param_groups)
    if _is_a(value, "torch.nn", "Module"):
        return [*(each for each in vars(value).values() if isinstance(each, _SCALARS)), *value._modules.values()]
    home = getattr(sys.modules.get(type(value).__module__), "__file__", None)
    is_open = isinstance(value, SimpleNamespace) or _is_a(value, "argparse", "Namespace") or (home and is_users(home))
    return vars(value).items() if is_open and hasattr(value, "__dict__") else None
