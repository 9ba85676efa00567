"""Random values for a round, at the cost of a copy. Drawing each of them would take a twentieth of a CPU's step."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pairing.probe.transfers import to_device

_POOL_SIZE = 65_537
"""A prime, so that no two rows of a matrix are alike."""


class Normals:
    """One pool of normals, drawn by NumPy, repeated from a random offset. It is the same on every device."""

    def __init__(self, seed: Sequence[int], device: torch.device) -> None:
        self._rng = np.random.default_rng(seed)
        pool = self._rng.standard_normal(_POOL_SIZE, dtype=np.float32)
        self._twice = to_device(torch.from_numpy(np.tile(pool, 2)), device)

    def draw(self, shape: Sequence[int], std: float = 1, dtype: torch.dtype = torch.float32) -> Tensor:
        size, offset = math.prod(shape), int(self._rng.integers(_POOL_SIZE))
        period = (self._twice[offset : offset + min(size, _POOL_SIZE)] * std).to(dtype)
        return torch.cat([period] * (size // _POOL_SIZE) + [period[: size % _POOL_SIZE]]).view(*shape)
