"""Catches a checkpointed block whose recomputation differs from its first forward pass.

Two runs of such a block can agree bit for bit, and both have wrong gradients.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _NormBase
from torch.utils import checkpoint

from pairing.patching import with_attribute, with_item
from pairing.probe.digest import Digest
from pairing.probe.parts import digest_in
from pairing.script.probes.source import Source


def _digest(source: Source, value: object) -> Digest:
    # Integer tensors are left out: kernels save workspaces of them, which they fill only in part.
    with source.emitter:
        return digest_in(source.digests, value, lambda part: part.is_floating_point() or part.dtype is torch.bool)


class _Saved:
    """What torch notes about a tensor that a block saves, to compare after recomputing it; and its digest."""

    def __init__(self, metadata: object, tensor: Tensor, source: Source) -> None:
        # Batch norm saves its running statistics, which each pass moves on and its gradients do not use.
        module = source.calls.innermost and source.calls.innermost.module
        is_statistic = isinstance(module, _NormBase) and tensor.data_ptr() in map(Tensor.data_ptr, module.buffers())
        self._metadata, self._digest = metadata, None if is_statistic else _digest(source, tensor)
        self._source, self._site = source, source.calls.site or "checkpoint"

    def __ne__(self, other: object) -> bool:
        if not isinstance(other, _Saved):
            return self._metadata != other
        if self._digest is not None and other._digest is not None:
            self._source.recomputations.compare(self._site, self._digest, other._digest)
        return self._metadata != other._metadata

    def __repr__(self) -> str:
        return repr(self._metadata)


@contextmanager
def watch_checkpoints(watching: Callable[[], Source | None]) -> Iterator[None]:
    def with_digest(describe: Callable[[Tensor], object]) -> Callable[[Tensor], object]:
        return lambda tensor: _Saved(describe(tensor), tensor, s) if (s := watching()) else describe(tensor)

    forward = checkpoint.CheckpointFunction.forward

    def reentrant_forward(ctx: Any, function: Callable[..., Any], *args: Any) -> Any:
        outputs = forward(ctx, function, *args)
        if source := watching():
            owner = getattr(function, "__self__", function)
            site = (source.names.of(owner) if isinstance(owner, torch.nn.Module) else None) or source.calls.site
            first = _digest(source, outputs)

            def run_again(*inputs: Any) -> Any:
                again = function(*inputs)
                if source.is_on:
                    source.recomputations.compare(site or "checkpoint", first, _digest(source, again))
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
