"""Watches what `torch.compile` makes from outside, so that it cuts the same graphs as without us."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from pairing.compare.streams import COMPILED, GRAPH
from pairing.patching import with_attribute
from pairing.probe.dispatch import never_compiled
from pairing.script.launch.instruments import Compiled
from pairing.script.probes.module_calls import Entered
from pairing.script.probes.source import Source


@contextmanager
def watch_compiled(current: Callable[[], Source], watching: Callable[[], Source | None]) -> Iterator[None]:
    @functools.wraps(compile_ := torch.compile)
    def watched_compile(*args: Any, **kwargs: Any) -> Any:
        compiled = compile_(*args, **kwargs)
        if torch.compiler.is_compiling() or not (source := watching()):
            return compiled
        if (mode := source.options.pins.compiled) not in (Compiled.AS_IS, *modes_entered):
            modes_entered.add(mode)
            stack.enter_context(by_graph() if mode == Compiled.BY_GRAPH else torch.compiler.set_stance("force_eager"))
        # A module is seen when it is called. With nothing to compile, torch gives a decorator, which calls this.
        is_a_function = not isinstance(compiled, nn.Module) and (args or kwargs.get("model"))
        return _watched_function(compiled, watching) if is_a_function else compiled

    def by_graph() -> Any:
        from torch._dynamo.output_graph import OutputGraph

        compile_graph = OutputGraph.call_user_compiler

        def watched(output: Any, *args: Any, **kwargs: Any) -> Any:
            return _watched_graph(compile_graph(output, *args, **kwargs), _name_of(output), current)

        return with_attribute(OutputGraph, "call_user_compiler", watched)

    modes_entered: set[str] = set()
    with ExitStack() as stack:
        stack.enter_context(with_attribute(torch, "compile", watched_compile))
        yield


def _watched_function(compiled: Callable[..., Any], watching: Callable[[], Source | None]) -> Callable[..., Any]:
    site = getattr(compiled, "__name__", "compiled")

    @functools.wraps(compiled)
    def watched(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not (source := watching()):
            return compiled(*args, **kwargs)
        source.note_unseen_code(COMPILED)
        if not source.is_between_calls:  # Whatever called it is probed.
            with source.calls.unwatched(source.options.pins.compiled == Compiled.EAGER_FROM_OUTSIDE):
                return compiled(*args, **kwargs)
        entered, before = source.enter_function(site, args, kwargs), _versions(source)
        with source.calls.unwatched(source.options.pins.compiled == Compiled.EAGER_FROM_OUTSIDE):
            outputs = compiled(*args, **kwargs)
        source.leave_module(entered, outputs)
        if source.options.pins.compiled != Compiled.EAGER:
            for optimizer, version in _versions(source).items():
                if version != before.get(optimizer, version):  # No hook has seen this step.
                    source.after_update(optimizer)
        return outputs

    never_compiled(watched)
    return watched


def _versions(source: Source) -> dict[Optimizer, int]:
    """Each write to a tensor, compiled or not, raises its version."""
    return {
        optimizer: sum(each._version for group in optimizer.param_groups for each in group["params"])
        for optimizer in source.clock.optimizers
    }


def _name_of(output: Any) -> str:
    code, number = output.root_tx.f_code, torch._guards.CompileContext.current_compile_id()
    return f"{GRAPH}{number} ({code.co_name} at {code.co_filename.rpartition('/')[2]}:{code.co_firstlineno})"


def _watched_graph(run: Callable[..., Any], site: str, current: Callable[[], Source]) -> Callable[..., Any]:
    def watched(*args: Any) -> Any:
        outputs = run(*args)
        if current().is_on:
            current().leave_module(Entered(site), outputs)
        return outputs

    return watched
