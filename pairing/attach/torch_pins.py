"""The pins that need torch, and `--deterministic`."""

import os
from typing import Any

import torch
import torch.utils.deterministic

from pairing.attach.operator_trace import OperatorMode
from pairing.attach.options import AttachOptions, Pin
from pairing.compare.operators import allocates


class _ZeroNewMemory(OperatorMode):
    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        return result.zero_() if allocates(str(operator)) else result


def pin_torch(options: AttachOptions) -> None:
    if options.deterministic or Pin.OPERATOR in options.pins:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=not options.deterministic)
        # That would also fill new memory, which is a cause of its own.
        torch.utils.deterministic.fill_uninitialized_memory = options.deterministic  # type: ignore[attr-defined]
    if Pin.TORCH in options.pins:
        torch.manual_seed(0)
    if Pin.THREADS in options.pins:
        torch.set_num_threads(1)
        vars(torch)["set_num_threads"] = lambda _count: None
    if Pin.MEMORY in options.pins:
        _ZeroNewMemory().__enter__()
