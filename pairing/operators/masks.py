"""A set of a tensor's elements, as it crosses the wire: a bit for each, compressed."""

import base64
import zlib

import numpy as np
from numpy.typing import NDArray


def to_text(mask: NDArray[np.bool_]) -> str:
    return base64.b64encode(zlib.compress(np.packbits(mask).tobytes(), 1)).decode()


def from_text(text: str) -> int:
    """As one integer, for `&` and `bit_count`."""
    return int.from_bytes(zlib.decompress(base64.b64decode(text)))
