"""Training data as tokens: the batch that each step takes, and the loss that it is trained on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from pairing.errors import UsageError
from pairing.probe.collectives import Group


@dataclass(frozen=True)
class Batch:
    inputs: Tensor
    """[S, B]"""
    targets: Tensor
    """[S, B]"""
    positions: Tensor
    """[S, B], or [S, 1] where all sequences agree."""
    mask: Tensor | None = None
    """[B, 1, S, S]: which tokens each may attend to. None means all before it."""


class Dataset(Protocol):
    """`tokens` is one integer tensor that holds all of some sequences, along dimension 1."""

    def draw(self, seed: int, step: int, count: int) -> Tensor:
        """A step's tokens, for all ranks."""

    def batch(self, tokens: Tensor) -> Batch: ...

    def loss(self, tokens: Tensor, token_losses: Tensor, tp: Group) -> Tensor:
        """This rank's share of the mean loss, from the losses of its part of the sequence."""

    def contents(self) -> bytes:
        """Equal for two datasets only if they train alike."""


class Text:
    """Windows of a text at seeded offsets, [S + 1, B], trained to predict the next token."""

    def __init__(self, tokens: Sequence[int], seq_len: int) -> None:
        if len(tokens) <= seq_len:
            raise UsageError(f"--data has only {len(tokens)} tokens; add text, or lower --seq-len {seq_len}")
        self._tokens = np.fromiter(tokens, dtype=np.int32, count=len(tokens))
        self._seq_len = seq_len

    def draw(self, seed: int, step: int, count: int) -> Tensor:
        starts = np.random.default_rng([seed, step, 1]).integers(len(self._tokens) - self._seq_len, size=count)
        return torch.from_numpy(self._tokens[np.arange(self._seq_len + 1)[:, None] + starts]).long()

    @staticmethod
    def batch(tokens: Tensor) -> Batch:
        return Batch(tokens[:-1], tokens[1:], torch.arange(len(tokens) - 1, device=tokens.device)[:, None])

    def loss(self, tokens: Tensor, token_losses: Tensor, tp: Group) -> Tensor:
        return token_losses.mean() / tp.size

    def contents(self) -> bytes:
        return self._tokens.tobytes()
