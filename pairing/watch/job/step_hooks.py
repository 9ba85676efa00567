"""Tells a rank's watch where the job's steps end, and keeps Pairing's own errors from the job."""

import atexit
import ctypes
import functools
import multiprocessing.util
import os
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from pairing.hardware.gpus import is_capturing
from pairing.patching import with_attribute
from pairing.probe.dispatch import never_compiled
from pairing.probe.parts import tensors_in
from pairing.script.hooks.recomputation import Recomputing, watch_checkpoints
from pairing.script.probes.names import Names
from pairing.watch.job.channel import Settings, report_failure
from pairing.watch.job.rank_watch import RankWatch

_PATIENCE = 256
"""After this many backward passes, or steps of other optimizers, the one that set the pace is taken to have retired."""


class StepHooks:
    """A step ends when the first optimizer has stepped. With no optimizer in sight, each backward pass is one."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._names = settings, Names()
        self._has_optimizer = False
        self._reset()

    def _reset(self) -> None:
        self._watch: RankWatch | None = None
        self._is_over = False
        self._device: torch.device | None = None
        self._leader: Callable[[], Optimizer | None] = lambda: None
        self._num_passes = self._num_other_steps = 0

    def install(self) -> None:
        backward, construct = torch.autograd.backward, Optimizer.__init__

        @functools.wraps(backward)
        def watched_backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
            backward(tensors, *args, **kwargs)
            if not torch.compiler.is_compiling():
                self._guarded(self._after_backward, tensors)

        @functools.wraps(construct)
        def watched_construct(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
            self._has_optimizer = True
            construct(optimizer, *args, **kwargs)

        def before_step(optimizer: Optimizer, _args: object, _kwargs: object) -> None:
            if not torch.compiler.is_compiling():
                self._guarded(self._before_step, optimizer)

        def after_step(optimizer: Optimizer, _args: object, _kwargs: object) -> None:
            if not torch.compiler.is_compiling() and optimizer is self._leader():
                self._guarded(self._end_step)

        def note_parent(parent: nn.Module, name: str, child: nn.Module | None) -> None:
            if not torch.compiler.is_compiling():
                self._guarded(self._names.note_parent, parent, name, child)

        def recomputing() -> Recomputing | None:
            is_on = self._watch and self._watch.recompute_check.is_on and not torch.compiler.is_compiling()
            return self._watch.recompute_check if self._watch and is_on else None

        never_compiled(watched_backward, watched_construct, before_step, after_step, note_parent, recomputing)
        never_compiled(StepHooks._guarded, nor_their_callees=True)
        # Collecting the stack would unhook, and that fails once Python is shutting down.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(stack := ExitStack()))
        stack.enter_context(with_attribute(torch.autograd, "backward", watched_backward))
        stack.enter_context(with_attribute(Optimizer, "__init__", watched_construct))
        stack.enter_context(watch_checkpoints(recomputing))
        register_optimizer_step_pre_hook(before_step)
        register_optimizer_step_post_hook(after_step)
        register_module_module_registration_hook(note_parent)
        os.register_at_fork(after_in_child=self._after_fork)

    def _guarded(self, action: Callable[..., object], *args: object) -> None:
        if self._is_over or is_capturing(self._device):
            return
        try:
            action(*args)
        except Exception as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        watch, self._watch, self._is_over = self._watch, None, True
        if watch:
            with suppress(Exception):
                watch.stand_down()
        report_failure(watch.channel if watch else None, error)

    def _after_backward(self, roots: object) -> None:
        if torch._C._current_graph_task_id() >= 0:  # A checkpoint's own backward pass.
            return
        self._device = self._device or next((each.device for each in tensors_in(roots)), None)
        self._num_passes += 1
        if not self._has_optimizer or self._num_passes > _PATIENCE:
            if self._watch:
                self._watch.obey()
            self._end_step()

    def _before_step(self, optimizer: Optimizer) -> None:
        self._num_passes, self._num_other_steps = 0, self._num_other_steps + 1
        if self._leader() is None or self._num_other_steps > _PATIENCE:
            self._leader = weakref.ref(optimizer)
        if is_leader := optimizer is self._leader():
            self._num_other_steps = 0
        if self._watch:
            self._watch.before_update(optimizer, is_leader=is_leader)

    def _end_step(self) -> None:
        if self._watch:
            self._watch.end_step()
        elif device := self._device or self._device_of_the_weights():
            self._watch = RankWatch(self._settings, device, self._names, self._give_up)
            # atexit does not run in a forked multiprocessing child.
            multiprocessing.util.Finalize(None, self._close, exitpriority=100)
            atexit.register(self._close)
            self._watch.end_step()

    def _device_of_the_weights(self) -> torch.device | None:
        groups = leader.param_groups if (leader := self._leader()) else []
        return next((each.device for group in groups for each in group["params"]), None)

    def _close(self) -> None:
        if self._watch:
            self._guarded(self._watch.close)
            self._watch, self._is_over = None, True

    def _after_fork(self) -> None:
        """A DataLoader's worker checks nothing. A child that trains gets a watch of its own."""
        if self._watch:
            self._watch.stand_down()
            self._watch.channel.close(flushes=False)
        self._reset()
