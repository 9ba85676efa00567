"""Finds the plain, dense tensors inside whatever a user's code passes around."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor, nn

from pairing.probe.digest import Combined, Digests

_DEEPEST = 8
_HOLD_NONE = {type(None), bool, int, float, str}
_ORDINARY_TYPES = {Tensor, nn.Parameter}
_ordinary_keys: set[int] = set()
"""The dispatch keys of tensors that were found to be their own one part. They tell every special kind but complex."""


def tensors_in(value: object, depth: int = 0) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if depth == _DEEPEST or type(value) in _HOLD_NONE:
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
    if type(tensor) not in _ORDINARY_TYPES or tensor.is_complex():
        return _unwrapped_parts(tensor)
    if (keys := torch._C._dispatch_keys(tensor).raw_repr()) not in _ordinary_keys:
        if len(parts := _unwrapped_parts(tensor)) != 1 or parts[0] is not tensor:
            return parts
        _ordinary_keys.add(keys)
    return [tensor]


def _unwrapped_parts(tensor: Tensor) -> list[Tensor]:
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor) or isinstance(tensor, torch._subclasses.FakeTensor):
        return []
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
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
