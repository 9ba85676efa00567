"""Digests the tensors that a script saves: with torch, safetensors or a distributed checkpoint, on any thread."""

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from pairing.attach.callers import users_line
from pairing.attach.imports import AfterImport
from pairing.attach.source import Source
from pairing.attach.tensors import digest_of_live
from pairing.compare.streams import Save
from pairing.probe.digest import Digests
from pairing.probe.tensors import unobserved

_TORCH = os.path.dirname(torch.__file__) + os.sep
_DEEPEST = 8
_MOST_TENSORS = 50_000
_GENERATOR_STATE_SHAPES = ((5056,), (16,))


@contextmanager
def watch_saves(watching: Callable[[], Source | None]) -> Iterator[None]:
    def wrap(owner: object, name: str, value: str, target: str, *, is_torchs_own: bool = False) -> None:
        """`value` and `target` name its first two arguments."""

        @functools.wraps(save := getattr(owner, name))
        def watched(*args: Any, **kwargs: Any) -> Any:
            # Torch also saves to pickle a tensor, and for each part of a distributed checkpoint.
            is_wanted = is_torchs_own or not sys._getframe(1).f_code.co_filename.startswith(_TORCH)
            if is_wanted and (source := watching()) and not source.options.connects:
                given = dict(zip((value, target), args, strict=False)) | kwargs
                _note(source, given.get(value), given.get(target))
            return save(*args, **kwargs)

        stack.enter_context(patch.object(owner, name, watched))

    def on_safetensors(module: ModuleType) -> None:
        wrap(module, "save_file", "tensors", "filename")
        wrap(module, "save", "tensors", "metadata")

        @functools.wraps(load := module.load_file)
        def announced(filename: Any, *args: Any, **kwargs: Any) -> Any:
            sys.audit("open", filename, "r", os.O_RDONLY)  # Its native code does not.
            return load(filename, *args, **kwargs)

        stack.enter_context(patch.object(module, "load_file", announced))

    def on_checkpoints(module: ModuleType) -> None:
        wrap(module, "_save_state_dict", "state_dict", "storage_writer", is_torchs_own=True)

    with ExitStack() as stack:
        wrap(torch, "save", "obj", "f")
        stack.enter_context(AfterImport("safetensors.torch", on_safetensors))
        stack.enter_context(AfterImport("torch.distributed.checkpoint.state_dict_saver", on_checkpoints))
        yield


def _note(source: Source, value: object, target: object) -> None:
    with unobserved():
        taken = Digests()
        pending = {name: digest_of_live(taken, [tensor]) for name, tensor in _named_tensors(value, "")}
        digests = {name: int(each) for name, each in pending.items()}
    path = target if isinstance(target, str | os.PathLike) else getattr(target, "name", getattr(target, "path", None))
    file = source.options.display(os.path.abspath(path)) if isinstance(path, str | os.PathLike) else "memory"
    # Another thread saves at no fixed step.
    step = source.step if threading.current_thread() is threading.main_thread() else None
    if digests:
        source.on_save(Save(file, users_line(), step, dict(list(digests.items())[:_MOST_TENSORS])))


def _named_tensors(value: object, name: str, depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        # An unused generator has another state in every run.
        if not (value.dtype is torch.uint8 and tuple(value.shape) in _GENERATOR_STATE_SHAPES):
            yield name or "the tensor", value
        return
    if isinstance(value, nn.Module):
        value = dict([*value.named_parameters(), *value.named_buffers()])
    items = value.items() if isinstance(value, Mapping) else enumerate(value) if isinstance(value, list | tuple) else ()
    for key, item in items if depth < _DEEPEST else ():
        yield from _named_tensors(item, f"{name}.{key}".removeprefix("."), depth + 1)
