"""One call of an operator, and what a shuffle made of it, as data that can be stored and sent."""

import base64
import zlib
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from pairing.operators.blocks import ALIGNMENT
from pairing.operators.logged import View
from pairing.record import Record


class TensorLayout(Record):
    dtype: str
    shape: list[int]
    stride: list[int]
    offset: int
    device: str

    @classmethod
    def of(cls, view: View) -> Self:
        offset = view.offset + view.skew // view.item_bytes
        return cls(**view._asdict() | {"offset": offset % (ALIGNMENT // view.item_bytes)})


class ComparedOutput(Record):
    position: int
    unpadded: list[int] | None = None


class OperatorCall(Record):
    """As in a reproducer's operator.json."""

    name: str
    arguments: dict[str, Any]
    flags: dict[str, Any]
    generator: str
    inputs: list[TensorLayout]
    writes: list[int]
    outputs: list[ComparedOutput]
    device: str
    environment: dict[str, str]
    variables: dict[str, str]
    """The environment variables that choose kernels. Those that were not set are empty."""


class Shuffled(Record):
    """One output, after the inputs were rotated and the output rotated back."""

    output: int
    is_close: bool
    """The operator treats those rows or columns alike, apart from rounding."""
    changed: str
    """A bit for each element, compressed."""
    unlike_theirs: str
    """The same, against the other side's output for inputs that were not rotated."""


def mask_to_text(mask: NDArray[np.bool_]) -> str:
    return base64.b64encode(zlib.compress(np.packbits(mask).tobytes(), 1)).decode()


def mask_from_text(text: str) -> int:
    """As one integer, for `&` and `bit_count`."""
    return int.from_bytes(zlib.decompress(base64.b64decode(text)))
