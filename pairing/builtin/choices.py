"""Multiple-choice questions. An answer's score is its mean log-probability for each token.

One sequence holds the prompt once, then each answer as a branch that sees only the prompt and itself.
Training is on the cross-entropy among the scores, so it optimises just what is measured.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from pairing.builtin.data import Batch
from pairing.builtin.data_files import Question
from pairing.builtin.flow import Flow
from pairing.builtin.mesh import GatherSequence, Mesh
from pairing.builtin.model import Llama
from pairing.errors import UsageError
from pairing.probe.collectives import Group
from pairing.probe.tap import Tap

Encode = Callable[[str], Sequence[int]]
_INPUT, _TARGET, _POSITION, _BRANCH, _LABEL = range(5)
_PROMPT, _PADDING = -1, -2
_NEVER = -1e9


class Choices:
    """Questions in seeded epochs, as [S, B, 5]."""

    def __init__(self, questions: Sequence[Question], encode: Encode, seq_len: int) -> None:
        self.labels = [question.label for question in questions]
        self._num_answers = max(len(question.answers) for question in questions)
        if seq_len < 2 * self._num_answers:
            raise UsageError(f"--seq-len {seq_len} is too short for {self._num_answers} answers")
        self._tokens = np.stack([_pack(question, encode, seq_len) for question in questions], axis=1)

    def draw(self, seed: int, step: int, count: int) -> Tensor:
        size = len(self.labels)
        places = (divmod(number, size) for number in range((step - 1) * count, step * count))
        chosen = [np.random.default_rng([seed, epoch, 2]).permutation(size)[place] for epoch, place in places]
        return torch.from_numpy(self._tokens[:, chosen]).long()

    def batch(self, tokens: Tensor) -> Batch:
        branch = tokens[..., _BRANCH].t()[:, None, None, :]
        mask = ((branch == _PROMPT) | (branch == branch.mT)).tril()
        return Batch(tokens[..., _INPUT], tokens[..., _TARGET], tokens[..., _POSITION], mask)

    def loss(self, tokens: Tensor, token_losses: Tensor, tp: Group) -> Tensor:
        scores = self._scores(tokens, token_losses, tp).log_softmax(-1)
        is_right = tokens[0, :, _LABEL, None] == torch.arange(self._num_answers, device=tokens.device)
        return -scores.where(is_right, 0).sum(-1).mean() / tp.size

    def contents(self) -> bytes:
        return self._tokens.tobytes()

    @torch.no_grad()
    def answer(self, model: Llama, mesh: Mesh, tap: Tap) -> list[int]:
        """Data-parallel replicas share the questions. Every rank returns all the choices."""
        device = model.weights["embed.weight"].device
        chosen = torch.zeros(len(self.labels), dtype=torch.long, device=device)
        for index in range(mesh.dp.rank, len(self.labels), mesh.dp.size):
            tokens = torch.from_numpy(self._tokens[:, [index]]).long().to(device)
            token_losses = model.token_losses(self.batch(tokens), Flow(mesh, tap, step=0))
            chosen[index] = self._scores(tokens, token_losses, mesh.tp).nan_to_num(_NEVER).argmax()
        return mesh.dp.sum(chosen).tolist()

    def _scores(self, tokens: Tensor, token_losses: Tensor, tp: Group) -> Tensor:
        """[B, answers]"""
        whole: Tensor = GatherSequence.apply(token_losses, tp)
        is_in = tokens[..., _BRANCH, None] == torch.arange(self._num_answers, device=tokens.device)
        lengths = is_in.sum(0)
        return (-whole[..., None].where(is_in, 0).sum(0) / lengths.clamp(min=1)).where(lengths > 0, _NEVER)


def _pack(question: Question, encode: Encode, seq_len: int) -> "np.ndarray[tuple[int, ...], np.dtype[np.int32]]":
    """The answers may take three quarters of the sequence. The prompt keeps its end."""
    answers = [encode(f" {answer}")[: 3 * seq_len // 4 // len(question.answers)] for answer in question.answers]
    *stem, fork = encode(question.prompt)[sum(map(len, answers)) - seq_len - 1 :]
    rows = [(token, 0, position, _PROMPT) for position, token in enumerate(stem)]
    for number, answer in enumerate(answers):
        for offset, (token, target) in enumerate(zip([fork, *answer], answer, strict=False)):
            rows.append((token, target, len(stem) + offset, number))
    rows += [(0, 0, 0, _PADDING)] * (seq_len - len(rows))
    return np.array([(*row, question.label) for row in rows], dtype=np.int32)
