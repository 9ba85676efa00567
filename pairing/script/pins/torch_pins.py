"""The pins that need torch, `--deterministic`, and the log of draws from torch's generators."""

import os
import threading
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from pairing.compare.generator_states import TORCH
from pairing.hardware.gpus import gpu_module
from pairing.operators.arguments import OperatorArguments
from pairing.operators.logged import allocates
from pairing.patching import with_attribute
from pairing.probe.dispatch import OperatorMode, draws
from pairing.probe.tensors import memory_of, unobserved
from pairing.script.launch.instruments import LaunchOptions, Pin
from pairing.script.lines.visits import Did
from pairing.script.pins.draws import DrawLog
from pairing.script.pins.seeds import pin_generator


class _TorchDraws(OperatorMode):
    def __init__(self, log: DrawLog) -> None:
        super().__init__()
        self._log = log

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if draws(operator, args, kwargs) and not _is_private(kwargs.get("generator")):
            self._log.note(TORCH, partial(_state_for, operator, args, kwargs))
        return operator(*args, **kwargs)


def _state_for(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    with unobserved():
        return zlib.crc32(OperatorArguments(operator, args, kwargs).generator_state())


def _state_on_the_host() -> int:
    with unobserved():
        state = torch.default_generator.get_state()
    return zlib.crc32(memory_of(state))


@contextmanager
def logging_draws(log: DrawLog) -> Iterator[None]:
    """A dispatch mode holds in one thread, so each new thread gets its own."""
    run_thread = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

    def run_thread_logged(thread: threading.Thread) -> None:
        with _TorchDraws(log):
            run_thread(thread)

    with ExitStack() as stack:
        stack.enter_context(with_attribute(threading.Thread, "_bootstrap_inner", run_thread_logged))
        for name in ("manual_seed", "seed", "set_rng_state", "get_rng_state"):
            what = Did.SAVED_STATE if name.startswith("get") else Did.SEEDED
            noting = log.noting(what, TORCH, getattr(torch, name), _state_on_the_host)
            for module in (torch, torch.random):
                stack.enter_context(with_attribute(module, name, noting))
        stack.enter_context(_TorchDraws(log))
        yield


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
