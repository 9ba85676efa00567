"""Catches a checkpointed block whose recomputation differs from its first forward pass.

Two runs of such a block can agree bit for bit, and both have wrong gradients.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils import checkpoint

from pairing.patching import with_attribute, with_item
from pairing.probe.digest import Digest, Digests
from pairing.probe.parts import digest_in

Marked = tuple[str, Digest]
"""Where a value was computed, and its digest."""


class Recomputing(Protocol):
    def mark(self, value: object, block: object = None) -> Marked | None:
        """A tensor that a block saves, or the outputs of a reentrant `block`. None if it is not to be compared."""

    def compare(self, first: Marked, again: Marked) -> None: ...


def digest_of_saved(digests: Digests, value: object) -> Digest:
    """Integer tensors are left out: kernels save workspaces of them, which they fill only in part."""
    return digest_in(digests, value, lambda part: part.is_floating_point() or part.dtype is torch.bool)


class _Saved:
    """What torch notes about a tensor that a block saves, to compare after recomputing it; and its digest."""

    def __init__(self, metadata: object, tensor: Tensor, owner: Recomputing) -> None:
        self._metadata, self._owner, self._marked = metadata, owner, owner.mark(tensor)

    def __ne__(self, other: object) -> bool:
        if not isinstance(other, _Saved):
            return self._metadata != other
        if self._marked and other._marked:
            self._owner.compare(self._marked, other._marked)
        return self._metadata != other._metadata

    def __repr__(self) -> str:
        return repr(self._metadata)


@contextmanager
def watch_checkpoints(current: Callable[[], Recomputing | None]) -> Iterator[None]:
    def with_digest(describe: Callable[[Tensor], object]) -> Callable[[Tensor], object]:
        return lambda tensor: _Saved(describe(tensor), tensor, owner) if (owner := current()) else describe(tensor)

    forward = checkpoint.CheckpointFunction.forward

    def reentrant_forward(ctx: Any, function: Callable[..., Any], *args: Any) -> Any:
        outputs = forward(ctx, function, *args)
        if (owner := current()) and (first := owner.mark(outputs, function)):

            def run_again(*inputs: Any) -> Any:
                if marked := owner.mark(again := function(*inputs), function):
                    owner.compare(first, marked)
                return again

            ctx.run_function = run_again
        return outputs

    # Without reentry a recomputation stops at its last saved tensor, so those are all there is to compare.
    checks = checkpoint._allowed_determinism_checks_to_fns
    with (
        with_item(checks, "default", with_digest(checks["default"])),
        with_item(checks, "none", with_digest(checks["none"])),
        with_attribute(checkpoint.CheckpointFunction, "forward", staticmethod(reentrant_forward)),
    ):
        yield
