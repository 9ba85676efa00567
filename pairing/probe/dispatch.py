"""How Pairing's own code sits inside torch: seeing single operators, and staying out of compiled graphs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode

_CALL_OTHERS_UNDER_AUTOCAST = {
    torch.ops.aten._transformer_encoder_layer_fwd.default,
    torch.ops.aten._native_multi_head_attention.default,
}


class OperatorMode(TorchDispatchMode):
    """Sees each operator that torch runs. That is slow, so of healthy runs only a paired script uses one."""

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if FakeTensor in types or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return func(*args, **kwargs or {})  # Only shapes are being worked out, as for a DTensor's sharding.
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # A DTensor, say. It comes back here as operators on its local part.
        if func in _CALL_OTHERS_UNDER_AUTOCAST:  # Inside a mode, autocast is off.
            with torch.overrides.enable_reentrant_dispatch():
                return self.run(func, args, kwargs or {})
        return self.run(func, args, kwargs or {})

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first operator imports torch._dynamo, perhaps in the midst of an import.


class LastingMode(OperatorMode):
    """For the whole life of a script. It leaves compiled code compiled, and so does not see inside that."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def leave(self) -> None:
        """Unless a mode of the script's lies above it."""
        if _get_current_dispatch_mode() is self:
            self.__exit__(None, None, None)


@contextmanager
def apart_from_the_script() -> Iterator[None]:
    """Without its modes and autocast. Unlike in `unobserved`, modes and subclasses of our own work here."""
    ours = torch._C._SetExcludeDispatchKeyGuard(torch.DispatchKey.Python, False)
    with _disable_current_modes(), ours, torch._C._DisableAutocast(), torch.inference_mode(False), torch.no_grad():
        yield


def arguments_by_name(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {each.name: value for each, value in zip(operator._schema.arguments, args, strict=False)} | kwargs


def lacks_dropout(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Attention is marked as random, though without dropout it draws nothing."""
    takes_dropout = any(each.name == "dropout_p" for each in operator._schema.arguments)
    return takes_dropout and not arguments_by_name(operator, args, kwargs).get("dropout_p")


def draws(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return torch.Tag.nondeterministic_seeded in operator.tags and not lacks_dropout(operator, args, kwargs)


def never_compiled(*functions: Callable[..., Any], nor_their_callees: bool = False) -> None:
    """Has torch.compile pass over these frames, so that it cuts the same graphs as without us."""
    actions = eval_frame._FrameAction
    skip = eval_frame._FrameExecStrategy(actions.SKIP, actions.SKIP if nor_their_callees else actions.DEFAULT)
    for function in functions:
        eval_frame.set_code_exec_strategy(function.__code__, skip)


never_compiled(OperatorMode.__torch_dispatch__, nor_their_callees=True)
