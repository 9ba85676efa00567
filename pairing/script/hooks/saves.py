"""Digests the tensors and arrays that a script saves, on any thread."""

import functools
import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import islice
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from xxhash import xxh3_64

from pairing.compare.streams import Save
from pairing.patching import with_attribute
from pairing.probe.callers import is_users, users_line
from pairing.probe.digest import Digests
from pairing.probe.parts import digest_of_live
from pairing.probe.tensors import unobserved
from pairing.script.hooks.imports import AfterImport
from pairing.script.pins.leftovers import NATIVE_WRITE
from pairing.script.probes.source import Source

_TORCH = os.path.dirname(torch.__file__) + os.sep
_DEEPEST = 8
_MOST_TENSORS = 50_000
_TARGETS = ("f", "file", "fname", "filename", "storage_writer")
# An unused generator has another state in every run. These are torch's on a CPU and on a GPU, and NumPy's.
_GENERATOR_STATES = {("torch.uint8", (5056,)), ("torch.uint8", (16,)), ("uint32", (624,))}


def _is_not_torchs(file: str) -> bool:
    """Torch also saves to pickle a tensor, and for each part of a distributed checkpoint."""
    return not file.startswith(_TORCH)


@contextmanager
def watch_saves(watching: Callable[[], Source | None]) -> Iterator[None]:
    def wrap(owner: object, name: str, *parameters: str, is_wanted: Callable[[str], bool] = _is_not_torchs) -> None:
        """`parameters` are its first two: what it saves, and where. `is_wanted` is asked of the caller's file."""

        @functools.wraps(save := getattr(owner, name))
        def watched(*args: Any, **kwargs: Any) -> Any:
            if is_wanted(sys._getframe(1).f_code.co_filename) and (source := watching()):
                given = dict(zip(parameters, args, strict=False)) | kwargs
                target = next((given.pop(each) for each in _TARGETS if each in given), None)
                values = [given[each] for each in parameters if each in given]
                _note(source, values[0] if values else dict(enumerate(args[1:])) | given, target)
            return save(*args, **kwargs)

        stack.enter_context(with_attribute(owner, name, watched))

    def on_safetensors(module: ModuleType) -> None:
        wrap(module, "save_file", "tensors", "filename")
        wrap(module, "save", "tensors", "metadata")

        @functools.wraps(load := module.load_file)
        def announced(filename: Any, *args: Any, **kwargs: Any) -> Any:
            sys.audit("open", filename, "r", os.O_RDONLY)  # Its native code does not.
            return load(filename, *args, **kwargs)

        stack.enter_context(with_attribute(module, "load_file", announced))

    def on_checkpoints(module: ModuleType) -> None:
        wrap(module, "_save_state_dict", "state_dict", "storage_writer", is_wanted=lambda _: True)

    def on_numpy(module: ModuleType) -> None:
        wrap(module, "save", "file", "arr")
        wrap(module, "savetxt", "fname", "X")
        wrap(module, "savez", "file")
        wrap(module, "savez_compressed", "file")

    callbacks: dict[str, Callable[[ModuleType], None]] = {
        "safetensors.torch": on_safetensors,
        "safetensors.numpy": lambda module: wrap(module, "save_file", "tensor_dict", "filename"),
        "torch.distributed.checkpoint.state_dict_saver": on_checkpoints,
        "numpy": on_numpy,
        "joblib": lambda module: wrap(module, "dump", "value", "filename", is_wanted=is_users),
    }
    with ExitStack() as stack:
        wrap(torch, "save", "obj", "f")
        wrap(pickle, "dump", "obj", "file", is_wanted=is_users)  # Libraries pickle for their own ends.
        for name, callback in callbacks.items():
            stack.enter_context(AfterImport(name, callback))
        yield


def _note(source: Source, value: object, target: object) -> None:
    """Tensors and arrays are noted apart, since a save is paired by its names and older traces have no arrays."""
    with unobserved():
        taken, named = Digests(), dict(islice(_named_values(value, ""), _MOST_TENSORS))
        pending = {name: digest_of_live(taken, [each]) for name, each in named.items() if isinstance(each, Tensor)}
        tensors = {name or "the tensor": int(each) for name, each in pending.items()}
    arrays = {name or "the array": _digest_of_array(each) for name, each in named.items() if name not in pending}
    path = target if isinstance(target, str | os.PathLike) else getattr(target, "name", getattr(target, "path", None))
    file = source.options.scratch.display(os.path.abspath(path)) if isinstance(path, str | os.PathLike) else "memory"
    if isinstance(target, str | os.PathLike):
        sys.audit(NATIVE_WRITE, target)
    # Another thread saves at no fixed step.
    step = source.clock.step if threading.current_thread() is threading.main_thread() else None
    for digests in filter(None, (tensors, arrays)):
        source.saves.add(Save(file, users_line(), step, digests))


def _digest_of_array(array: Any) -> int:
    digest = xxh3_64(f"{array.dtype}{array.shape}".encode())
    digest.update(sys.modules["numpy"].ascontiguousarray(array).reshape(-1).view("uint8"))
    return digest.intdigest()


def _is_numeric_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return bool(numpy and isinstance(value, numpy.ndarray) and value.dtype.kind in "biufc")


def _named_values(value: Any, name: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Tensor) or _is_numeric_array(value):
        if (str(value.dtype), tuple(value.shape)) not in _GENERATOR_STATES:
            yield name, value
        return
    if isinstance(value, nn.Module):
        value = dict([*value.named_parameters(), *value.named_buffers()])
    items = value.items() if isinstance(value, Mapping) else enumerate(value) if isinstance(value, list | tuple) else ()
    if depth < _DEEPEST:
        for key, item in items:
            yield from _named_values(item, f"{name}.{key}".removeprefix("."), depth + 1)
