"""Finds the plain, dense tensors inside whatever a user's code passes around."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from pairing.probe.digest import Combined, Digests

_DEEPEST = 8
_HOLD_NONE = {type(None), bool, int, float, str}
_ORDINARY_TYPES = {Tensor, nn.Parameter}
_REAL_TYPES = {torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.bool}
_has_storage, _is_wrapped = torch._C._has_storage, torch._C._functorch.is_functorch_wrapped_tensor


def tensors_in(value: Any, depth: int = 0) -> list[Tensor]:
    # `isinstance` is slow to say no, and this is asked at every probe.
    if (kind := type(value)) is Tensor:
        return [value]
    if (kind is tuple or kind is list) and _ORDINARY_TYPES.issuperset(map(type, value)):
        return list(value)
    if isinstance(value, Tensor):
        return [value]
    if depth == _DEEPEST or kind in _HOLD_NONE:
        return []
    if not isinstance(value, (tuple, list)):
        if isinstance(value, (dict, Mapping)):
            # By key, because the order of a dictionary that was built from a set changes nothing.
            value = [value[key] for key in sorted(value, key=lambda key: key if isinstance(key, str) else "")]
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
        else:
            return []
    return [tensor for item in value for tensor in tensors_in(item, depth + 1)]


def named_tensors_in(value: object) -> list[tuple[str, Tensor]]:
    """The same ones, each with the key or the position that it has in the value. The first position has no name."""
    if dataclasses.is_dataclass(value) and not isinstance(value, (type, Mapping)):
        value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if not isinstance(value, Mapping):
        value = {place or "": each for place, each in enumerate(value if isinstance(value, tuple | list) else [value])}
    return [
        (f"{key}.{place}" if place else str(key), tensor)
        for key, item in value.items()
        for place, tensor in enumerate(tensors_in(item, depth=1))
    ]


def plain_parts(tensor: Tensor) -> list[Tensor]:
    """Views of the memory that holds a tensor's values; none if it has no values. Call it unobserved."""
    is_dense = type(tensor) in _ORDINARY_TYPES and tensor.dtype in _REAL_TYPES and _has_storage(tensor)
    if is_dense and not (tensor.is_meta or tensor.is_nested or tensor.is_neg() or _is_wrapped(tensor)):
        return [tensor]
    return _unwrapped_parts(tensor)


def _unwrapped_parts(tensor: Tensor) -> list[Tensor]:
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor) or isinstance(tensor, torch._subclasses.FakeTensor):
        return []
    if _is_wrapped(tensor):
        return []
    if hasattr(tensor, "__tensor_flatten__"):  # DTensor and other wrappers.
        if hasattr(tensor, "trigger_wait"):  # The result of a collective that may still be running.
            return plain_parts(tensor.trigger_wait())
        inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        return [part for each in inner if isinstance(each, Tensor) for part in plain_parts(each)]
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return []
    if type(tensor) not in _ORDINARY_TYPES:
        tensor = tensor.detach()
    if tensor.is_sparse:
        return [tensor._indices(), *plain_parts(tensor._values())]
    if tensor.is_nested:
        return list(tensor.unbind())
    if tensor.is_quantized:
        return [tensor.int_repr()]
    if tensor.layout is not torch.strided:
        return plain_parts(tensor.to_dense())
    tensor = tensor.resolve_conj().resolve_neg()
    return [torch.view_as_real(tensor) if tensor.is_complex() else tensor]


def overwrite(part: Tensor, values: Tensor) -> None:
    """In place, so that it reaches what autograd saved and what the optimizer holds, and unnoticed by both."""
    once = tuple(slice(1) if stride == 0 else slice(None) for stride in part.stride())
    with torch.inference_mode(part.is_inference()):
        part.data[once].copy_(values[once])


def digest_in(digests: Digests, value: object, wanted: Callable[[Tensor], bool]) -> Combined:
    """Over the tensors in a value, each on its own device. Call it unobserved."""
    return Combined(digests.add(part) for tensor in tensors_in(value) for part in plain_parts(tensor) if wanted(part))


def digest_of_live(digests: Digests, values: Iterable[object]) -> Combined:
    """FSDP frees the memory under tensors that it is not using."""
    tensors = [value for value in values if isinstance(value, Tensor)]
    return digest_in(digests, tensors, lambda part: part.untyped_storage().nbytes() > 0)


def is_computed(tensor: Tensor) -> bool:
    try:
        return tensor.grad_fn is not None
    except RuntimeError:  # Raised for a view that was made, and then written to, without gradients.
        return False
