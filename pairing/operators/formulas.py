"""Plain arithmetic for operators with no fit decomposition in torch. Each takes the operator, then its arguments."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pairing.probe.dispatch import arguments_by_name


def formula_for(name: str) -> Callable[..., Any] | None:
    if name.startswith("_scaled_dot_product") and "attention" in name:
        return _attention
    if name.startswith("_foreach_"):
        return _for_each
    return _BY_NAME.get(name)


def _mean(_operator: Any, x: Tensor, dim: list[int] | None = None, keepdim: bool = False, **_: Any) -> Tensor:
    total = x.sum(dim, keepdim)
    return total / (x.numel() / max(total.numel(), 1))


def _var_mean(operator: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    given = arguments_by_name(operator, args, kwargs)
    x, dim, keepdim = given["self"], given.get("dim"), given.get("keepdim", False)
    correction = given.get("correction", given.get("unbiased", 1))
    squares = (x - _mean(None, x, dim, keepdim=True)).square().sum(dim, keepdim)
    freedom = x.numel() / max(squares.numel(), 1) - (1 if correction is None else correction)
    return squares / freedom, _mean(None, x, dim, keepdim)


def _norm(_operator: Any, x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, **_: Any) -> Tensor:
    if math.isinf(ord) or ord < 1:
        raise NotImplementedError
    return x.abs().pow(ord).sum(dim, keepdim).pow(1 / ord)


def _convolution(operator: Any, *args: Any, **kwargs: Any) -> Tensor:
    """As a matmul of the input's windows."""
    given = arguments_by_name(operator, args, kwargs)
    if given["transposed"]:
        raise NotImplementedError
    weight, groups, ndim = given["weight"], given["groups"], given["weight"].ndim - 2
    stride, padding, dilation = ((given[name] * ndim)[:ndim] for name in ("stride", "padding", "dilation"))
    x = torch.constant_pad_nd(given["input"], [each for each in reversed(padding) for _ in range(2)])
    for axis, size in enumerate(weight.shape[2:]):
        x = x.unfold(2 + axis, dilation[axis] * (size - 1) + 1, stride[axis])[..., :: dilation[axis]]
    places = x.shape[2 : 2 + ndim]
    windows = x.reshape(len(x), groups, weight.shape[1], places.numel(), -1).transpose(3, 4).flatten(2, 3)
    result = (weight.reshape(groups, len(weight) // groups, -1) @ windows).flatten(1, 2)
    shifted: Tensor = result if given["bias"] is None else result + given["bias"][:, None]
    return shifted.view(*shifted.shape[:2], *places)


def _for_each(operator: Any, *args: Any, **kwargs: Any) -> Any:
    name = operator.overloadpacket.__name__.removeprefix("_foreach_")
    results = []
    for index in range(len(args[0])):
        first, *rest = (each[index] if isinstance(each, list) else each for each in args)
        if name.startswith("addc"):  # Their factor goes by keyword.
            results.append(getattr(first, name)(*rest[:2], value=rest[2] if rest[2:] else 1))
        else:
            results.append(_norm(None, first, *rest[:1]) if name == "norm" else getattr(first, name)(*rest, **kwargs))
    return None if name.endswith("_") else results


def _adam(operator: Any, *args: Any, **kwargs: Any) -> None:
    given = arguments_by_name(operator, args, kwargs)
    if given["amsgrad"] or given["maximize"] or given.get("grad_scale") is not None:
        raise NotImplementedError
    lr, beta1, beta2, decay = (given[name] for name in ("lr", "beta1", "beta2", "weight_decay"))
    lists = (given[name] for name in ("self", "grads", "exp_avgs", "exp_avg_sqs", "state_steps"))
    for weight, gradient, first, second, step in zip(*lists, strict=True):
        if operator.overloadpacket.__name__ == "_fused_adamw_":
            weight.mul_(1 - lr * decay)
        else:
            gradient = gradient + decay * weight
        first.add_((gradient - first) * (1 - beta1))
        second.copy_(beta2 * second + (1 - beta2) * gradient * gradient)
        weight.sub_(lr / (1 - beta1**step) * first / (second.sqrt() / (1 - beta2**step).sqrt() + given["eps"]))


def _attention(operator: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """Every kind of fused attention names its arguments alike. The backward pass works from the saved results."""
    given = arguments_by_name(operator, args, kwargs)
    query, scale = given["query"], given.get("scale") or given["query"].shape[-1] ** -0.5
    group = query.shape[1] // given["key"].shape[1]
    key, value = (given[name][:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2) for name in ("key", "value"))
    scores = query @ key.mT * scale
    if (bias := given.get("attn_mask", given.get("attn_bias"))) is not None:
        scores = scores + bias
    if given.get("is_causal"):
        scores = scores.where(torch.ones(scores.shape[-2:], dtype=torch.bool).tril(), -math.inf)
    if (upstream := given.get("grad_out", given.get("grad_out_"))) is None:
        peak = scores.amax(-1, keepdim=True)
        weights = (scores - peak).exp()
        total = weights.sum(-1, keepdim=True)
        return weights @ value / total, (peak + total.log())[..., 0]

    weights = (scores - given["logsumexp"][..., : query.shape[2], None]).exp()
    to_scores = weights * (upstream @ value.mT - (upstream * given["out"]).sum(-1, keepdim=True)) * scale
    shared = (each.unflatten(1, (-1, group)).sum(2) for each in (to_scores.mT @ query, weights.mT @ upstream))
    return to_scores @ key, *shared


_BY_NAME: dict[str, Callable[..., Any]] = {
    "_fused_adam_": _adam,
    "_fused_adamw_": _adam,
    "convolution": _convolution,
    "linalg_vector_norm": _norm,
    "mean": _mean,
    "var": lambda *args, **kwargs: _var_mean(*args, **kwargs)[0],
    "var_mean": _var_mean,
}
