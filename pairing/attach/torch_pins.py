"""The pins that need torch, and `--deterministic`."""

import os
from typing import Any

import torch
import torch.utils.deterministic

from pairing.attach.operators import OperatorMode
from pairing.job.watch import Pin, Watch
from pairing.results.operator_log import allocates


class _ZeroNewMemory(OperatorMode):
    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        return result.zero_() if allocates(str(operator)) else result


def pin_torch(watch: Watch) -> None:
    if watch.deterministic or Pin.OPERATOR in watch.pins:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=not watch.deterministic)
        # That would also fill new memory, which is a cause of its own.
        torch.utils.deterministic.fill_uninitialized_memory = watch.deterministic  # type: ignore[attr-defined]
    if Pin.TORCH in watch.pins:
        torch.manual_seed(0)
    if Pin.THREADS in watch.pins:
        torch.set_num_threads(1)
        vars(torch)["set_num_threads"] = lambda _count: None
    if Pin.MEMORY in watch.pins:
        _ZeroNewMemory().__enter__()
