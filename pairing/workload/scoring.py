"""Answers multiple-choice questions: the choice is the answer with the lowest mean loss for each token."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pairing.probe.tap import Tap
from pairing.workload.data import Batch, EncodedQuestion
from pairing.workload.flow import Flow
from pairing.workload.mesh import Mesh
from pairing.workload.model import Llama

_PROMPT, _PADDING = -1, -2


@torch.no_grad()
def choose_answers(model: Llama, questions: Sequence[EncodedQuestion], mesh: Mesh, tap: Tap) -> list[int]:
    """Data-parallel replicas share the questions. Every rank returns all the choices."""
    device = model.weights["embed.weight"].device
    choices = torch.zeros(len(questions), dtype=torch.long, device=device)
    for index in range(mesh.dp.rank, len(questions), mesh.dp.size):
        batch, branch = _pack(questions[index], mesh.tp.size, device)
        losses = mesh.tp.all_gather(model.token_losses(batch, Flow(mesh, tap, step=0)))[:, 0]
        means = [losses[branch == answer].mean() for answer in range(len(questions[index].answers))]
        choices[index] = torch.stack(means).nan_to_num(torch.inf).argmin()
    return mesh.dp.sum(choices).tolist()


def _pack(question: EncodedQuestion, tp: int, device: torch.device) -> tuple[Batch, Tensor]:
    """One sequence holds the prompt once, then each answer as a branch that sees only the prompt and itself."""
    *stem, fork = question.prompt
    rows = [(token, 0, position, _PROMPT) for position, token in enumerate(stem)]
    for number, answer in enumerate(question.answers):
        for offset, (token, target) in enumerate(zip([fork, *answer], answer, strict=False)):
            rows.append((token, target, len(stem) + offset, number))
    rows += [(0, 0, 0, _PADDING)] * (-len(rows) % tp)
    inputs, targets, positions, branch = torch.tensor(rows, device=device).unbind(1)
    mask = ((branch == _PROMPT) | (branch == branch[:, None])).tril()
    return Batch(inputs[:, None], targets[:, None], positions, mask), branch
