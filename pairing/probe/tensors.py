"""Looks at a tensor's bits and memory, unseen by the code that owns it."""

import ctypes

import torch
from torch import Tensor

_INTEGER_OF_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_DisableTorchFunction, _DisableTorchDispatch = torch._C.DisableTorchFunction, torch._C._DisableTorchDispatch
_is_grad_enabled, _set_grad_enabled = torch.is_grad_enabled, torch._C._set_grad_enabled


class unobserved:
    """Keeps our own operations out of autograd, out of the operator log, and out of the user's modes and subclasses.

    It is entered at every probe, and a generator with three `with` statements would take longer than most digests.
    """

    __slots__ = "_dispatch", "_function", "_had_gradients"

    def __enter__(self) -> None:
        self._function, self._dispatch = _DisableTorchFunction(), _DisableTorchDispatch()
        self._function.__enter__()
        self._dispatch.__enter__()
        self._had_gradients = _is_grad_enabled()
        if self._had_gradients:
            _set_grad_enabled(False)

    def __exit__(self, *_: object) -> None:
        if self._had_gradients:
            _set_grad_enabled(True)
        self._dispatch.__exit__(None, None, None)
        self._function.__exit__(None, None, None)


def flattened(tensor: Tensor) -> Tensor:
    """With a stride of 1, which torch does not promise of a contiguous tensor of one element."""
    return tensor.detach().contiguous().as_strided((tensor.numel(),), (1,))


def as_integers(tensor: Tensor) -> Tensor:
    """A view of the same bits, in which NaN equals the same NaN and 0.0 differs from -0.0."""
    return tensor.view(_INTEGER_OF_WIDTH[tensor.element_size()])


def memory_of(tensor: Tensor) -> memoryview:
    """The bytes of a contiguous CPU tensor, without a copy. They last only as long as the tensor."""
    if not tensor.nbytes:
        return memoryview(bytearray())
    return memoryview((ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def dtype_name(of: Tensor | torch.dtype) -> str:
    return str(of.dtype if isinstance(of, Tensor) else of).removeprefix("torch.")


def in_place_of(tensor: Tensor, values: Tensor) -> Tensor:
    """`values` from the CPU, laid out as `tensor` is. Other strides could mean another kernel, and other bits."""
    return values.to(tensor.device) if is_lazy(tensor) else torch.empty_like(tensor).copy_(values)


def is_lazy(tensor: Tensor) -> bool:
    """An XLA tensor is a node of a graph until that is cut. It has no memory to share."""
    return bool(tensor.is_xla)  # type: ignore[attr-defined]


def without_repeats(tensor: Tensor) -> Tensor:
    """A dimension that was expanded has size 1 again."""
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def covers_its_storage(tensor: Tensor) -> bool:
    """An expanded tensor may only seem to."""
    return tensor.nbytes == tensor.untyped_storage().nbytes() and 0 not in tensor.stride()
