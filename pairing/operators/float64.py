"""Computes an operator in float64, with a bound on each element's rounding error, and without its own kernel.

The operator is decomposed into arithmetic that NumPy does. Each step passes on the error of its operands, and adds
what a healthy kernel may add at the loosest precision that the flags allow.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from pairing.operators import repro
from pairing.operators.bound import BoundOperator
from pairing.operators.formulas import formula_for

Array = NDArray[np.float64]
Exact = dict[int, tuple[Array, Array]]
"""By the position of each floating-point output: its elements, and their bounds. An infinite bound judges nothing."""
MAX_ELEMENTS = 1 << 27
"""Of any one tensor. Each takes 16 bytes, several times over."""
_SLACK = 2
FAR = 2
"""A result is far beyond its bound if it is off by this many times as much."""
# A library's exp or sin is good to a few units in the last place.
_UNITS_OF_A_FUNCTION = 4
_UNIT_ROUNDOFF = {"tf32": 2.0**-10, "bf16": 2.0**-8}

_POINTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("abs", "cos", "exp", "expm1", "log", "log1p", "sin", "sqrt", "tanh")},
    "maximum": np.maximum,
    "minimum": np.minimum,
    "mul": np.multiply,
    "neg": np.negative,
    "pow": np.float_power,
    "add": lambda x, y, alpha=1: x + y,
    "sub": lambda x, y, alpha=1: x - y,
    "div": lambda x, y: np.divide(x, y),
    "erf": np.vectorize(math.erf, otypes=[float]),
    "reciprocal": np.reciprocal,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "clone": lambda x, **_: x,
    "_to_copy": lambda x, **_: x,
    "convert_element_type": lambda x, _: x,
}
_SUMS: dict[str, Callable[..., Any]] = {
    "mm": np.matmul,
    "bmm": np.matmul,
    "mv": np.matmul,
    "dot": np.matmul,
    "sum": lambda x, dim=None, keepdim=False, **_: np.sum(x, tuple(dim) if dim and x.ndim else None, keepdims=keepdim),
}
# These are left to torch, as long as they are not the operator in question.
_TORCH_SUMS = {"cumsum", "index_add", "index_put", "_unsafe_index_put", "scatter_add"}
_MOVES = {
    "_unsafe_view",
    "cat",
    "constant_pad_nd",
    "flip",
    "gather",
    "index",
    "index_select",
    "scatter",
    "stack",
    "tril",
    "where",
}


class Unsupported(Exception):
    pass


@dataclass(frozen=True)
class _Precision:
    """Unit roundoffs, and the operator whose kernel must not be used."""

    in_question: str
    storage: float
    arithmetic: float
    products: float
    tiny: float
    """An intermediate value below this may be flushed to zero,"""
    huge: float
    """and one above this may overflow."""


class _Bounded(Tensor):
    """A float64 value, and how far from it a healthy kernel's may lie."""

    value: Tensor
    error: Tensor
    precision: _Precision
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, value: Any, error: Any, precision: _Precision) -> "_Bounded":
        value, error = (torch.as_tensor(each, dtype=torch.float64) for each in (value, error))
        if value.numel() > MAX_ELEMENTS:
            raise Unsupported
        made = Tensor._make_wrapper_subclass(cls, value.shape, dtype=torch.float64)
        made.value, made.error, made.precision = value.contiguous(), error.expand(value.shape).contiguous(), precision
        return made

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _apply(func, args, kwargs or {})


def _parts(part: str, arguments: Any) -> Any:
    return tree_map_only(_Bounded, lambda each: getattr(each, part), arguments)


def _apply(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = operator.overloadpacket.__name__
    precision = next(each.precision for each in tree_leaves((args, kwargs)) if isinstance(each, _Bounded))
    may_use_torch = name != precision.in_question
    if outs := [each.name for each in operator._schema.arguments if each.is_out]:
        functional = getattr(torch.ops.aten, name)(*args, **{key: kwargs[key] for key in kwargs if key not in outs})
        for key, result in zip(outs, tree_leaves(functional), strict=True):
            kwargs[key].value, kwargs[key].error = result.value, result.error
        return tuple(kwargs[key] for key in outs) if outs[1:] else kwargs[outs[0]]
    if formula := formula_for(name):
        return formula(operator, *args, **kwargs)
    if name.endswith("_"):
        result = args[1] if name == "copy_" else getattr(torch.ops.aten, name[:-1])(*args, **kwargs)
        args[0].value, args[0].error = (getattr(result, each).expand(args[0].shape) for each in ("value", "error"))
        return args[0]
    if name in ("add", "sub") and (alpha := args[2] if args[2:] else kwargs.get("alpha", 1)) != 1:
        return getattr(torch, name)(args[0], args[1] * alpha)
    if name in _POINTWISE and not kwargs.get("rounding_mode") and kwargs.get("dtype", torch.half).is_floating_point:
        return _pointwise(partial(_POINTWISE[name], **kwargs), args, precision)
    if name in _SUMS:
        return _sum(partial(_SUMS[name], **kwargs), args, precision)
    if name in _TORCH_SUMS and may_use_torch:
        return _sum(partial(_through_torch, partial(operator, **kwargs)), args, precision)
    if name == "amax":
        dimensions, keepdims = tuple(args[1]) if args[1:] and args[1] else None, bool(args[2:] and args[2])
        value, error = (_parts(each, args[0]).numpy().max(dimensions, keepdims=keepdims) for each in ("value", "error"))
        return _Bounded(value, error, precision)
    if operator.is_view or (name in _MOVES and may_use_torch):
        return _moved(operator, args, kwargs, precision)
    if name.endswith("_like") or name.startswith("new_") or name in ("eq", "ne", "lt", "le", "gt", "ge", "isnan"):
        return _exact(operator(*_parts("value", args), **kwargs), precision)
    if (
        operator in decomposition_table
        and (found := decomposition_table[operator](*args, **kwargs)) is not NotImplemented
    ):
        return found
    if (found := operator.decompose(*args, **kwargs)) is not NotImplemented:
        return found
    raise Unsupported


def _exact(value: Any, precision: _Precision) -> Any:
    is_float = isinstance(value, Tensor) and not isinstance(value, _Bounded) and value.is_floating_point()
    return _Bounded(value, 0, precision) if is_float else value


def _moved(operator: Any, args: Any, kwargs: dict[str, Any], precision: _Precision) -> Any:
    """Errors go where their values go. A constant that is filled in has none."""
    args = tree_map(lambda each: _exact(each, precision), args)
    errors = operator(*tree_map_only(float, lambda _: 0.0, _parts("error", args)), **kwargs)
    return tree_map(partial(_Bounded, precision=precision), operator(*_parts("value", args), **kwargs), errors)


def _numpy(part: str, argument: Any) -> Any:
    argument = _parts(part, argument)
    return argument.numpy() if isinstance(argument, Tensor) else argument


def _through_torch(operator: Any, *args: Any) -> Array:
    result: Array = operator(*(torch.from_numpy(x) if isinstance(x, np.ndarray) else x for x in args)).numpy()
    return result


def _pointwise(function: Callable[..., Any], args: Sequence[Any], precision: _Precision) -> _Bounded:
    """Each operand in turn is moved as far as it may be wrong. A kernel may round a number to the tensors' type."""
    values = [_numpy("value", each) for each in args]
    result = function(*values)
    error = precision.storage * np.abs(result)
    for position, each in enumerate(args):
        if isinstance(each, _Bounded):
            size = np.abs(np.nan_to_num(values[position], posinf=0, neginf=0))
            reach = _numpy("error", each) + _UNITS_OF_A_FUNCTION * precision.arithmetic * size
        elif isinstance(each, int | float):
            reach = _rounding_of(each, precision)
        else:
            continue
        up, down = (
            function(*values[:position], values[position] + x, *values[position + 1 :]) for x in (reach, -reach)
        )
        error = error + np.where(np.isinf(reach), np.inf, np.fmax(np.abs(up - result), np.abs(down - result)))
    return _within_range(result, error, precision)


def _rounding_of(number: float, precision: _Precision) -> float:
    """0 for one that every type holds exactly, such as the 2 of a square."""
    is_exact = math.isinf(number) or (math.frexp(number)[0] * 256).is_integer()
    return 0 if is_exact else precision.storage * abs(number)


def _within_range(result: Array, error: Array, precision: _Precision) -> _Bounded:
    """An infinity, as in a mask, is exact. Nothing is known of a value that is finite only in float64."""
    error = np.where(np.isnan(error) | (np.abs(result) > precision.huge), np.inf, error + precision.tiny)
    return _Bounded(result, np.where(np.isfinite(result), error, 0), precision)


def _sum(function: Callable[..., Any], args: Sequence[Any], precision: _Precision) -> _Bounded:
    """n terms, added in any order, are off by at most n unit roundoffs of the sum of their sizes."""
    args = [_exact(each, precision) for each in args]

    def of(change: Callable[[Array, Array], Array]) -> Any:
        arrays = [(_numpy("value", each), _numpy("error", each), isinstance(each, _Bounded)) for each in args]
        return function(*(change(value, error) if is_bounded else value for value, error, is_bounded in arrays))

    if function.func is np.matmul and args[0].shape[:-1].numel() * args[1].shape[-1] > MAX_ELEMENTS:  # type: ignore[attr-defined]
        raise Unsupported
    result, size = of(lambda value, _: value), of(lambda value, _: np.abs(value))
    is_exact = not any(each.error.any() for each in args if isinstance(each, _Bounded))
    largest = size if is_exact else of(lambda value, error: np.abs(value) + error)
    num_terms = np.max(of(lambda value, _: np.ones_like(value)), initial=0)
    rounding = (num_terms * precision.arithmetic + precision.products) * largest + precision.storage * np.abs(result)
    error = largest - size + rounding + num_terms * precision.tiny
    return _within_range(result, np.where(largest > precision.huge, np.inf, error), precision)


def _precision_of(call: BoundOperator, outputs: Sequence[Tensor]) -> _Precision:
    types = {each.dtype for each in (*call.values, *outputs) if each.is_floating_point()}
    storage, flags = max(torch.finfo(each).eps for each in types) / 2, call.flags
    # Matrix units add by truncation, which is twice the error of rounding.
    arithmetic = 2.0**-52 if types == {torch.float64} else 2.0**-23
    ours = [name for name in flags if name.startswith("mkldnn") == (call.device_kind == "cpu")]
    # Both factors of a product may be rounded first. So may the partial sums of a 16-bit matmul.
    products = max(2 * _UNIT_ROUNDOFF.get(flags[name], 0) for name in ours if name != "threads") + storage
    if call.device_kind != "cpu" and flags.get("cuda.matmul.allow_fp16_accumulation") and torch.half in types:
        arithmetic = storage
    # For a GPU's operator, even the CPU's kernel of that name is another route.
    in_question = call.description.name.split(".")[1].rstrip("_") if call.device_kind == "cpu" else ""
    limits = torch.finfo(torch.float64 if types == {torch.float64} else torch.float32)
    return _Precision(in_question, storage, arithmetic, products, limits.smallest_normal, limits.max)


def check_in_float64(
    call: BoundOperator, ours: Sequence[Tensor], theirs: Sequence[Tensor]
) -> tuple[int, int, float] | None:
    """For each of two results, how many elements lie beyond their bound; then the norm of the float64 result."""
    if (exact := exact_outputs(call, ours)) is None:
        return None
    square = sum(float(np.square(value[np.isfinite(bound)]).sum()) for value, bound in exact.values())
    return num_beyond(exact, ours), num_beyond(exact, theirs), math.sqrt(square)


@np.errstate(all="ignore")
def exact_outputs(call: BoundOperator, like: Sequence[Tensor]) -> Exact | None:
    """None if float64 cannot judge this call."""
    if call.description.generator or not any(each.is_floating_point() for each in call.values):
        return None
    try:
        exact = _compute(call, like)
    except (Unsupported, RuntimeError, TypeError, AttributeError, AssertionError):  # No decomposition takes it.
        return None
    for position, (value, bound) in exact.items():
        limits = torch.finfo(like[position].dtype)
        # Denormals may be flushed to zero.
        exact[position] = value, np.where(np.abs(value) + bound < limits.max, bound + limits.smallest_normal, np.inf)
    return exact


@np.errstate(all="ignore")
def num_beyond(exact: Exact, outputs: Sequence[Tensor], factor: float = 1) -> int:
    return sum(
        int((np.isfinite(bound) & ~(np.abs(outputs[position].double().numpy() - value) <= factor * bound)).sum())
        for position, (value, bound) in exact.items()
    )


def _compute(call: BoundOperator, like: Sequence[Tensor]) -> Exact:
    precision, description = _precision_of(call, like), call.description.model_dump() | {"generator": ""}
    layouts = call.description.inputs
    if "norm" in call.description.name and _largest(first := call.values[0]) > math.sqrt(
        precision.huge / first.numel()
    ):
        raise Unsupported  # Its kernel may square values that the formula only subtracts.
    inputs = [
        _as_input(each.expand(layout.shape), precision) for each, layout in zip(call.values, layouts, strict=True)
    ]
    outputs = repro.run_operator(description, repro.find_operator(description["name"]), inputs, torch.device("cpu"))
    return {
        position: (each.value.numpy(), _SLACK * each.error.numpy())
        for position, each in enumerate(repro.compared_parts(description, outputs))
        if isinstance(each, _Bounded) and each.shape == like[position].shape
    }


def _as_input(tensor: Tensor, precision: _Precision) -> Tensor:
    """Matrix units take a denormal for zero."""
    if not tensor.is_floating_point():
        return tensor
    size = np.abs(tensor.double().numpy())
    return _Bounded(tensor, np.where(size < precision.tiny, size, 0), precision)


def _largest(tensor: Tensor) -> float:
    values = tensor.double().numpy()
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))
