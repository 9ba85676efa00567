"""Training data as tokens, and the batch that each step takes from it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from pairing.job.errors import UsageError
from pairing.job.questions import Question

Encode = Callable[[str], Sequence[int]]


@dataclass(frozen=True)
class Batch:
    inputs: Tensor
    """[S, B]"""
    targets: Tensor
    """[S, B]"""
    positions: Tensor
    """[S]"""
    mask: Tensor | None = None
    """[S, S]: which tokens each may attend to. None means all before it."""

    @classmethod
    def next_token(cls, tokens: Tensor) -> "Batch":
        return cls(tokens[:-1], tokens[1:], torch.arange(len(tokens) - 1, device=tokens.device))


class Dataset(Protocol):
    def draw(self, seed: int, step: int, count: int) -> tuple[Tensor, Tensor]:
        """A step's sequences for all ranks, [S + 1, count], and which targets count, [S, count]."""

    def contents(self) -> bytes:
        """Equal for two datasets only if they train alike."""


class Text:
    """Windows of a text, at seeded offsets."""

    def __init__(self, tokens: Sequence[int], seq_len: int) -> None:
        if len(tokens) <= seq_len:
            raise UsageError(f"--data has only {len(tokens)} tokens; add text, or lower --seq-len {seq_len}")
        self._tokens = np.fromiter(tokens, dtype=np.int32, count=len(tokens))
        self._seq_len = seq_len

    def draw(self, seed: int, step: int, count: int) -> tuple[Tensor, Tensor]:
        starts = np.random.default_rng([seed, step, 1]).integers(len(self._tokens) - self._seq_len, size=count)
        tokens = self._tokens[np.arange(self._seq_len + 1)[:, None] + starts]
        return torch.from_numpy(tokens).long(), torch.ones(self._seq_len, count)

    def contents(self) -> bytes:
        return self._tokens.tobytes()


@dataclass(frozen=True)
class EncodedQuestion:
    prompt: list[int]
    answers: list[list[int]]
    label: int

    @classmethod
    def of(cls, question: Question, encode: Encode, seq_len: int) -> "EncodedQuestion":
        """Cut so that the prompt and any one answer fit a sequence. The prompt keeps its end."""
        answers = [list(encode(f" {answer}"))[: max(seq_len // 2, 1)] for answer in question.answers]
        room = seq_len + 1 - max(map(len, answers))
        return cls(list(encode(question.prompt))[-room:], answers, question.label)


class Questions:
    """Each prompt with its right answer, in seeded epochs. Only the answer's tokens count."""

    def __init__(self, questions: list[EncodedQuestion], seq_len: int) -> None:
        self._questions = questions
        self._seq_len = seq_len

    def draw(self, seed: int, step: int, count: int) -> tuple[Tensor, Tensor]:
        tokens = torch.zeros(self._seq_len + 1, count, dtype=torch.long)
        counted = torch.zeros(self._seq_len, count)
        for column in range(count):
            epoch, place = divmod((step - 1) * count + column, len(self._questions))
            question = self._questions[np.random.default_rng([seed, epoch, 2]).permutation(len(self._questions))[place]]
            sequence = question.prompt + question.answers[question.label]
            tokens[: len(sequence), column] = torch.tensor(sequence)
            counted[len(question.prompt) - 1 : len(sequence) - 1, column] = 1
        return tokens, counted

    def contents(self) -> bytes:
        return repr(self._questions).encode()
