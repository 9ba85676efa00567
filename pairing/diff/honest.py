"""Runs one operator as an honest kernel might: in float64, with the roundings of a lower precision put in."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils._pytree import tree_leaves, tree_map_only

from pairing.diff.precision import Precision, rounded, truncated, unit_roundoff
from pairing.operators.formulas import formula_for
from pairing.probe.dispatch import OperatorMode

MULTIPLIES = re.compile(
    r"(add|badd)?b?mm|(add)?mv|dot|convolution(_backward)?|.*(attention|transformer|rnn|lstm|gru|grouped_mm).*"
)
"""The operators that autocast runs in its lower precision."""
RMS_OF_A_ROUNDING = 0.43
"""In unit roundoffs of the value, on average over a power of two."""
NO_KERNEL = (RuntimeError, TypeError, AttributeError, AssertionError, IndexError, KeyError, ValueError)

_FUSED = re.compile(r".*(softmax|norm|gelu|silu|attention|_loss).*|mean|var(_mean)?|addmm")
_SUMS = re.compile(
    r"(add|badd)?b?mm|mv|dot|convolution(_backward)?|(cum)?sum|embedding_dense_backward|(index|scatter)_add"
    r"|_?(adaptive_)?avg_pool\dd"
)
# On a CPU, these add up in the type of their result.
_SUMS_IN_PLACE = re.compile(r"native_layer_norm_backward|embedding_dense_backward|(index|scatter)_add")
_APPROXIMATES = re.compile(r"exp|expm1|log|log1p|erf|tanh|sigmoid|sin|cos|pow|rsqrt")
_UNITS_OF_A_FUNCTION = 2


def name_of(operator: Any) -> str:
    name: str = operator.overloadpacket.__name__
    return name


def taken_apart(operator: Any) -> Callable[..., Any] | None:
    formula = formula_for(name_of(operator))
    return partial(formula, operator) if formula else decomposition_table.get(operator)


def with_noise(values: Tensor, size: Tensor | float, generator: torch.Generator) -> Tensor:
    """Each is off by just that much, up or down, so that even a single value shows it."""
    signs = torch.randint(2, values.shape, generator=generator, dtype=torch.int8, device="cpu") * 2 - 1
    return values + (size * signs.to(torch.float64)).nan_to_num(0, 0, 0)


class Honest(OperatorMode):
    """It rounds every result. If it is `plain`, it also takes fused operators apart, and adds up term by term."""

    def __init__(self, precision: Precision, *, is_plain: bool) -> None:
        super().__init__()
        self.dtype = torch.float64
        """What to round to."""
        self._precision, self._is_plain = precision, is_plain
        self._sums_in_place = False
        self._generator = torch.Generator().manual_seed(0)

    def run_one(self, operator: Any, *args: Any, **kwargs: Any) -> Any:
        self._sums_in_place = bool(_SUMS_IN_PLACE.fullmatch(name_of(operator)))
        return self.run(operator, args, kwargs)

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, is_mutable = name_of(operator), operator._schema.is_mutable
        if self._is_plain and not is_mutable and _FUSED.fullmatch(name) and (parts := taken_apart(operator)):
            with self, suppress(*NO_KERNEL):
                if (result := parts(*args, **kwargs)) is not NotImplemented:
                    return result
        cut_to = self._precision.factors.get("conv" if "conv" in name else "matmul")
        if cut_to and MULTIPLIES.fullmatch(name) and not is_mutable:
            args = tree_map_only(Tensor, partial(truncated, to=cut_to), args)
        result = operator(*args, **kwargs)
        if operator.is_view or is_mutable:  # The caller rounds what was written in place.
            return result
        if self._is_plain:
            result = self._with_errors(name, operator, args, kwargs, result)
        return tree_map_only(Tensor, partial(rounded, dtype=self.dtype), result)

    def _with_errors(self, name: str, operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
        unit = unit_roundoff(self._precision.arithmetic)
        if _APPROXIMATES.fullmatch(name) and result.is_floating_point():
            return with_noise(result, _UNITS_OF_A_FUNCTION * unit * result.abs(), self._generator)
        if not _SUMS.fullmatch(name):
            return result
        if self._sums_in_place:
            unit = max(unit, unit_roundoff(self.dtype))

        def of(change: Callable[[Tensor], Tensor]) -> list[Any]:
            changed = tree_map_only(Tensor, lambda each: change(each) if each.is_floating_point() else each, args)
            return tree_leaves(operator(*changed, **kwargs))

        # Each of n additions rounds a partial sum. That wanders like the terms' norm, and grows toward the total.
        totals = [
            with_noise(
                total, RMS_OF_A_ROUNDING * unit * (n * (squares / 2 + total**2 / 3)).abs().sqrt(), self._generator
            )
            if total is not None and total.is_floating_point()
            else total
            for total, squares, n in zip(tree_leaves(result), of(torch.square), of(torch.ones_like), strict=True)
        ]
        return totals[0] if isinstance(result, Tensor) else tuple(totals)
