"""The pins that need torch, `--deterministic`, and the log of draws from torch's generators."""

import os
from typing import Any

import torch

from pairing.compare.generator_states import TORCH
from pairing.hardware.gpus import gpu_module
from pairing.operators.logged import allocates
from pairing.probe.dispatch import OperatorMode, draws
from pairing.script.launch.instruments import LaunchOptions, Pin
from pairing.script.pins.draws import DrawLog
from pairing.script.pins.seeds import pin_generator


class TorchDraws(OperatorMode):
    def __init__(self, log: DrawLog) -> None:
        super().__init__()
        self._log = log

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if draws(operator, args, kwargs) and not _is_private(kwargs.get("generator")):
            self._log.note(TORCH, torch.initial_seed)
        return operator(*args, **kwargs)


def _is_private(generator: torch.Generator | None) -> bool:
    defaults = torch.default_generator, *gpu_module().default_generators
    return generator is not None and all(generator._cdata != each._cdata for each in defaults)  # type: ignore[attr-defined, union-attr]


class _ZeroNewMemory(OperatorMode):
    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        return result.zero_() if allocates(str(operator)) else result


def pin_torch(options: LaunchOptions) -> None:
    pins = options.pins
    if pins.deterministic or Pin.OPERATOR in pins:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        # If it may only warn, attention does so, and keeps its nondeterministic backward pass.
        torch.use_deterministic_algorithms(True, warn_only=pins.is_lenient and not pins.deterministic)
        torch.backends.cudnn.benchmark = False
        ignore = vars(torch._C)["_set_cudnn_benchmark"] = lambda _enabled: None  # The script may turn it on later.
        vars(type(torch.backends.cudnn))["benchmark"].setter = ignore
        # That would also fill new memory, which is a cause of its own.
        torch.utils.deterministic.fill_uninitialized_memory = pins.deterministic  # type: ignore[attr-defined]
    pin_generator(options, Pin.TORCH, torch.initial_seed(), torch.manual_seed, torch.manual_seed)
    if Pin.THREADS in pins:
        torch.set_num_threads(1)
        vars(torch)["set_num_threads"] = lambda _count: None
    if Pin.MEMORY in pins:
        _ZeroNewMemory().__enter__()
