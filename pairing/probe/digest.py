"""The 64-bit digest that stands in for a tensor's bits."""

from array import array
from collections.abc import Iterable

from torch import Tensor
from xxhash import xxh3_64_intdigest

from pairing.probe.bits import memory_of

ALGORITHM = "xxh3-64"


def digest(tensor: Tensor) -> int:
    """Depends on the elements' bits and order, the shape and the type, but not on the strides."""
    dense = tensor.cpu().contiguous()  # No copy for a contiguous CPU tensor.
    seed = xxh3_64_intdigest(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
    return xxh3_64_intdigest(memory_of(dense), seed)


def digest_of_all(tensors: Iterable[Tensor]) -> int:
    return xxh3_64_intdigest(array("Q", [digest(tensor.detach()) for tensor in tensors]))
