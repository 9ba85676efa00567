"""Shows a user's blocks, queries, keys and linear layers to the guards, as the built-in model shows its own."""

from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack
from itertools import chain
from pathlib import PurePosixPath
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from pairing.guarded.parallelism import plain_name
from pairing.probe.dispatch import apart_from_the_script
from pairing.probe.keys import ProbeKey
from pairing.probe.parts import plain_parts, tensors_in
from pairing.probe.tap import Tap
from pairing.probe.tensors import unobserved

BLOCKS = tuple(f"{name}.[0-9]*" for name in ("layers", "layer", "blocks", "block", "h"))
QUERIES_AND_KEYS = (
    *("[qk]", "w[qk]", "[qk]_lin", "[qk]_*proj*", "[qk]_*norm", "query", "key", "kv_*proj*"),
    *("c_attn", "qkv", "qkv_proj", "[Ww]qkv", "query_key_value"),
)
Current = Callable[[str], tuple[Tap, ProbeKey] | None]
"""For a site: the tap of the attempt that is under way, if one is."""
_Show = Callable[[Tap, ProbeKey, nn.Module, tuple[Any, ...], dict[str, Any], Tensor], bool]


def modules_named(model: nn.Module, patterns: Iterable[str]) -> dict[nn.Module, str]:
    """A pattern fits the end of a dotted name, and its wildcards stay within one part of that."""
    found: dict[str, nn.Module] = {}
    paths = [each.replace(".", "/") for each in patterns]
    for name, module in model.named_modules():
        if any(map(PurePosixPath(plain_name(name).replace(".", "/")).match, paths)):
            found.setdefault(plain_name(name), module)  # A wrapper goes by the name of what it wraps.
    return {module: name for name, module in found.items()}


def _leaves_of(modules: dict[nn.Module, str]) -> dict[nn.Module, str]:
    """Those with weights. An adapter such as LoRA has dropout among its layers, which must not draw twice."""
    inside = chain.from_iterable(module.named_modules(prefix=name) for module, name in modules.items())
    return {each: plain_name(name) for name, each in inside if each._parameters and not each._modules}


class ModuleHooks:
    def __init__(
        self,
        model: nn.Module,
        guards: Collection[str],
        blocks: Iterable[str],
        queries_and_keys: Iterable[str],
        current: Current,
    ) -> None:
        self._current, self._handles, self._unseen = current, ExitStack(), set[str]()
        self.remove = self._handles.close
        linears = {x: plain_name(name) for name, x in model.named_modules() if type(x).forward is nn.Linear.forward}
        wanted: dict[str, tuple[dict[nn.Module, str], _Show, str]] = {
            "residual-gain": (modules_named(model, blocks), _show_block, "name them with blocks="),
            "qk-recompute": (
                _leaves_of(modules_named(model, queries_and_keys)),
                _show_path,
                "name them with queries_and_keys=",
            ),
            "abft": (linears, _show_matmul, "it checks nn.Linear, so leave it out"),
        }
        self._wanted = {guard: each for guard, each in wanted.items() if guard in guards}
        for guard, (modules, _, fix) in self._wanted.items():
            if not modules:
                raise ValueError(f"{guard} finds none of its modules in this model; {fix}")
        for guard, (modules, show, _) in self._wanted.items():
            hook = torch.compiler.disable(self._hook_for(guard, modules, show))
            for module in modules:
                # It comes first, so that it sees a tensor-parallel layer's result before that is summed.
                self._handles.enter_context(module.register_forward_hook(hook, prepend=True, with_kwargs=True))

    def begin(self) -> None:
        self._unseen = set(self._wanted)

    def check_all_were_seen(self) -> None:
        for guard in self._unseen:
            why = "they did not run, or the model was compiled and run before the guards were added"
            raise ValueError(f"{guard} saw none of its modules in this step: {why}")

    def _hook_for(self, guard: str, sites: dict[nn.Module, str], show: _Show) -> Callable[..., None]:
        def hook(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], outputs: object) -> None:
            """A copy of the model has this hook too."""
            is_recomputation = torch._C._current_graph_task_id() >= 0
            if is_recomputation or module not in sites or not (now := self._current(sites[module])):
                return
            if (results := _floats_in(outputs)) and show(*now, module, args, kwargs, results[0]):
                self._unseen.discard(guard)

        return hook


def _floats_in(value: object) -> list[Tensor]:
    return [each for each in tensors_in(value) if each.is_floating_point()]


def _local(tensor: Tensor) -> Tensor:
    with unobserved():
        return plain_parts(tensor)[0]


def _show_block(
    tap: Tap, key: ProbeKey, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], outputs: Tensor
) -> bool:
    if inputs := _floats_in([args, kwargs.get("hidden_states"), list(kwargs.values())]):
        with unobserved():
            tap.at_block(key, _local(inputs[0]), _local(outputs))
    return bool(inputs)


def _show_path(
    tap: Tap, key: ProbeKey, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], outputs: Tensor
) -> bool:
    computed = [outputs]

    def compute() -> Tensor:
        """The model has just made the first of the two calls."""
        return _local(computed.pop() if computed else _floats_in(module.forward(*args, **kwargs))[0])

    with _disable_current_modes():  # Selective checkpointing must find the same operators when it recomputes.
        tap.around_path(key, compute)()
    return True


def _show_matmul(
    tap: Tap, key: ProbeKey, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], outputs: Tensor
) -> bool:
    given = _floats_in([args, kwargs, module.weight, module.bias])
    is_partial = any(each.is_partial() for each in getattr(outputs, "placements", ()))
    if any(type(each) not in (Tensor, nn.Parameter) and not hasattr(each, "placements") for each in given[1:]):
        return False  # A quantized weight, say.
    with apart_from_the_script():
        product = _local(outputs)
        inputs, weight, *bias = (_local(each).to(product.dtype) for each in given)  # As autocast did.
        # DTensor may have moved the operands first, and shares a bias out among partial sums.
        fits = product.shape == (*inputs.shape[:-1], len(weight)) and inputs.shape[-1] == weight.shape[1]
        if is_checked := fits and not (bias and is_partial):
            tap.around_matmul(key, lambda: product, inputs, weight, *bias)()
    return is_checked
