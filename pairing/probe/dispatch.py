"""How Pairing's own code sits inside torch: seeing single operators, and staying out of compiled graphs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode


class OperatorMode(TorchDispatchMode):
    """Sees each operator that torch runs. That is slow, so of healthy runs only a paired script uses one."""

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if FakeTensor in types or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return func(*args, **kwargs or {})  # Only shapes are being worked out, as for a DTensor's sharding.
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # A DTensor, say. It comes back here as operators on its local part.
        return self.run(func, args, kwargs or {})

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first operator imports torch._dynamo, perhaps in the midst of an import.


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
