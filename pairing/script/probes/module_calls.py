"""Which module call each thread is inside, of what kind it is, and a digest of its inputs."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pairing.probe.digest import Combined, Digest, Digests
from pairing.probe.keys import CallKind
from pairing.probe.parts import is_computed, plain_parts


class Entered(NamedTuple):
    site: str
    call: CallKind = CallKind.TRAINING
    inputs: Digest | None = None
    module: nn.Module | None = None


class Calls(threading.local):
    innermost: Entered | None = None
    is_unwatched = False

    @property
    def site(self) -> str | None:
        return self.innermost.site if self.innermost else None

    @contextmanager
    def unwatched(self, is_wanted: bool = True) -> Iterator[None]:
        before, self.is_unwatched = self.is_unwatched, self.is_unwatched or is_wanted
        try:
            yield
        finally:
            self.is_unwatched = before

    def move_to(self, innermost: Entered | None, is_unwatched: bool = False) -> None:
        self.innermost, self.is_unwatched = innermost, is_unwatched

    def kind_of_next(self) -> CallKind:
        if torch._C._current_graph_task_id() >= 0:
            return CallKind.RECOMPUTATION
        if torch.is_grad_enabled():
            return CallKind.TRAINING
        # A reentrant checkpoint runs its first pass inside an autograd function. That also turns forward gradients off.
        if torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled():
            return CallKind.NO_GRAD
        return self.innermost.call if self.innermost else CallKind.TRAINING


class InputDigests:
    """With `reuses`, an activation that has not been written to since it was digested is not read again."""

    def __init__(self, digests: Digests, reuses: bool) -> None:
        self._digests, self._reuses = digests, reuses
        self._recent: dict[int, tuple[weakref.ref[Tensor], int, list[Digest]]] = {}

    def of(self, tensors: list[Tensor]) -> Digest:
        combined = Combined()
        for tensor in tensors:
            if (parts := self._remembered(tensor)) is None:
                parts = list(map(self._digests.add, plain_parts(tensor)))
                if is_computed(tensor):
                    self.remember(tensor, parts)
            combined += parts
        return self._early(combined)

    def known(self, args: tuple[object, ...]) -> Digest | None:
        """The same for a lone activation that needs no reading. It runs no operator."""
        parts = self._remembered(args[0]) if len(args) == 1 and type(args[0]) is Tensor else None
        return None if parts is None else self._early(Combined(parts))

    def _remembered(self, tensor: Tensor) -> list[Digest] | None:
        recent = self._recent.get(id(tensor))
        return recent[2] if recent and recent[0]() is tensor and recent[1] == tensor._version else None

    def _early(self, combined: Combined) -> Digest:
        return combined if self._digests.is_pending else combined.__index__()

    def remember(self, activation: Tensor, parts: list[Digest]) -> None:
        if self._reuses:
            self._recent[id(activation)] = weakref.ref(activation), activation._version, parts

    def forget(self) -> None:
        self._recent.clear()
