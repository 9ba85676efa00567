"""Connects a source to torch: to module calls, backward passes, optimizer steps and checkpoints."""

import functools
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch._C._dynamo import eval_frame
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from pairing.attach.recomputation import watch_checkpoints
from pairing.attach.source import Source

_COMPILED = "code under torch.compile was compared from outside only: its inputs, outputs and gradients"
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def _never_compiled(*functions: Callable[..., Any]) -> None:
    """Has torch.compile pass over these frames, so that it cuts the same graphs as without us."""
    skip = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.DEFAULT)
    for function in functions:
        eval_frame.set_code_exec_strategy(function.__code__, skip)


@contextmanager
def hooked(current: Callable[[], Source]) -> Iterator[None]:
    """`current` gives this process's source, which a fork replaces."""
    call, backward = nn.Module.__call__, torch.autograd.backward
    stepping = threading.local()

    def watching() -> Source | None:
        source = current()
        if source.is_closed or torch.utils.data.get_worker_info() or torch._C._get_tracing_state():
            return None
        if eval_frame.get_eval_frame_callback() is not None:
            source.notes[_COMPILED] = None
            return None
        return None if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing() else source

    # torch's global forward hooks would not see keyword arguments, and torch.compile traces into them.
    def watched_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or (source := watching()) is None:
            return call(module, *args, **kwargs)
        if module._compiled_call_impl or "_orig_mod" in module._modules:
            source.notes[_COMPILED] = None
        site, context = source.enter_module(module, (args, kwargs))
        outer = source.calls.site, source.calls.module, source.calls.call
        source.calls.site, source.calls.module, source.calls.call = site, module, context.call
        try:
            outputs = call(module, *args, **kwargs)
        finally:
            source.calls.site, source.calls.module, source.calls.call = outer
        source.leave_module(site, context, outputs)
        return outputs

    @functools.wraps(backward)
    def watched_backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
        if not torch.compiler.is_compiling() and (source := watching()):
            source.on_backward(tensors, args[0] if args else kwargs.get("grad_tensors"))
        backward(tensors, *args, **kwargs)

    def before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        if torch.compiler.is_compiling() or (source := watching()) is None:
            return None
        # An exception skips the hook after a step, so look at the stack and keep no count.
        if any(frame is getattr(stepping, "frame", None) for frame, _ in traceback.walk_stack(sys._getframe(1))):
            return None  # One optimizer wraps another.
        stepping.frame = sys._getframe(1)
        closure = kwargs.get("closure", args[1] if args[1:] else None)
        if not callable(closure):
            source.before_update(optimizer)
            return None

        def watched_closure() -> Any:  # Under Lightning, the whole forward and backward pass is in here.
            loss = closure()
            source.before_update(optimizer)
            return loss

        if "closure" in kwargs:
            return args, kwargs | {"closure": watched_closure}
        return (args[0], watched_closure, *args[2:]), kwargs

    def after_step(optimizer: Optimizer, _args: tuple[Any, ...], _kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling() or (source := watching()) is None:
            return
        if sys._getframe(1) is getattr(stepping, "frame", None):
            stepping.frame = None
            source.after_update(optimizer)

    def note_parent(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if not torch.compiler.is_compiling():
            current().names.note_parent(parent, name, child)

    _never_compiled(watching, watched_call, watched_backward, before_step, after_step, note_parent, current)
    with ExitStack() as stack:
        stack.enter_context(patch.object(nn.Module, "__call__", watched_call))
        stack.enter_context(patch.object(torch.autograd, "backward", watched_backward))
        stack.enter_context(register_optimizer_step_pre_hook(before_step))
        stack.enter_context(register_optimizer_step_post_hook(after_step))
        stack.enter_context(register_module_module_registration_hook(note_parent))
        stack.enter_context(watch_checkpoints(watching))
        yield
