"""Connects a source to torch: to module calls, backward passes, optimizer steps, and the rest of its hooks."""

import functools
import sys
import threading
import traceback
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch._C._dynamo import eval_frame
from torch.amp.grad_scaler import GradScaler
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from pairing.compare.streams import COMPILED, Extra
from pairing.patching import with_attribute
from pairing.probe.dispatch import never_compiled
from pairing.script.hooks.compiled import watch_compiled
from pairing.script.hooks.graphs import watch_graphs
from pairing.script.hooks.pipelines import is_inferring_shapes, watch_point_to_point
from pairing.script.hooks.recomputation import watch_checkpoints
from pairing.script.hooks.saves import watch_saves
from pairing.script.launch.instruments import Compiled
from pairing.script.probes.source import Source

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@contextmanager
def hooked(current: Callable[[], Source], without: Container[str] = ()) -> Iterator[None]:
    """`current` gives this process's source, which a fork replaces. `without` has the extra probes to leave out."""
    call, backward, grad = nn.Module.__call__, torch.autograd.backward, torch.autograd.grad
    stepping = threading.local()

    def watching() -> Source | None:
        source = current()
        if (
            not source.is_on
            or source.calls.is_unwatched
            or torch.utils.data.get_worker_info()
            or torch._C._get_tracing_state()
        ):
            return None
        if eval_frame.get_eval_frame_callback() is not None:
            source.note_unseen_code(COMPILED)
            return None
        return source

    # torch's global forward hooks would not see keyword arguments, and torch.compile traces into them.
    def watched_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or (source := watching()) is None:
            return call(module, *args, **kwargs)
        outer = (calls := source.calls).innermost
        if outer is None and is_inferring_shapes():
            with calls.unwatched():
                return call(module, *args, **kwargs)
        if is_compiled := bool(module._compiled_call_impl or "_orig_mod" in module._modules):
            source.note_unseen_code(COMPILED)
        entered = source.enter_module(module, args, kwargs)
        try:
            calls.move_to(entered, is_compiled and source.options.pins.compiled == Compiled.EAGER_FROM_OUTSIDE)
            outputs = call(module, *args, **kwargs)
        finally:
            calls.move_to(outer)
        source.leave_module(entered, outputs)
        return outputs

    @functools.wraps(backward)
    def watched_backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
        if torch.compiler.is_compiling() or (source := watching()) is None:
            return backward(tensors, *args, **kwargs)
        source.before_backward(tensors, args[0] if args else kwargs.get("grad_tensors"))
        backward(tensors, *args, **kwargs)
        return source.after_backward()

    @functools.wraps(grad)
    def watched_grad(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        """It is a backward pass of the training only where there is no optimizer to be handed gradients."""
        source = None if torch.compiler.is_compiling() or kwargs.get("create_graph") else watching()
        if not source or source.clock.has_optimizer or not source.is_between_calls or is_inferring_shapes():
            return grad(outputs, *args, **kwargs)
        source.before_backward(outputs, None, probes_loss=False)
        gradients = grad(outputs, *args, **kwargs)
        source.after_backward()
        return gradients

    def before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        if torch.compiler.is_compiling():
            return None
        if (source := watching()) is None:
            current().note_unseen_step(optimizer)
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

    def note_owner(module: nn.Module, _name: str, _parameter: object) -> None:
        if not torch.compiler.is_compiling():
            current().names.note_module(module)

    def note_copy(source: Source, module: nn.Module) -> None:
        """A module that is copied or unpickled registers nothing."""
        source.names.note_module(module)
        for name, child in module._modules.items():
            source.names.note_parent(module, name, child)

    def after(owner: type, name: str, note: Callable[[Source, Any], object]) -> Any:
        @functools.wraps(method := getattr(owner, name))
        def watched(instance: object, /, *args: Any, **kwargs: Any) -> Any:
            result = method(instance, *args, **kwargs)
            if not torch.compiler.is_compiling() and (source := watching()):
                note(source, instance)
            return result

        never_compiled(watched)
        return with_attribute(owner, name, watched)

    never_compiled(watching, watched_call, watched_backward, watched_grad, before_step, after_step, current)
    never_compiled(note_parent, note_owner)
    with ExitStack() as stack:
        for hook in (
            with_attribute(nn.Module, "__call__", watched_call),
            with_attribute(torch.autograd, "backward", watched_backward),
            with_attribute(torch.autograd, "grad", watched_grad),
            after(Optimizer, "__init__", lambda source, optimizer: source.clock.note_optimizer(optimizer)),
            after(GradScaler, "scale", lambda source, scaler: source.clock.note_scale(scaler)),
            after(GradScaler, "update", lambda source, scaler: source.clock.note_scale_update(scaler)),
            register_optimizer_step_pre_hook(before_step),
            register_optimizer_step_post_hook(after_step),
            register_module_module_registration_hook(note_parent),
            register_module_parameter_registration_hook(note_owner),
            watch_checkpoints(lambda: source.recomputations if (source := watching()) else None),
            watch_graphs(current, watching),
            watch_point_to_point(watching),
            watch_saves(watching),
        ):
            stack.enter_context(hook)
        if Extra.COPIES not in without:
            stack.enter_context(after(nn.Module, "__setstate__", note_copy))
        if Extra.COMPILED_FUNCTIONS not in without:
            stack.enter_context(watch_compiled(current, watching))
        yield
