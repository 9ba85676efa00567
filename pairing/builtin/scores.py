"""Saves a run's final models, and scores them on multiple-choice questions."""

from statistics import fmean

import torch
from torch import Tensor

from pairing.builtin.model import Llama
from pairing.builtin.trainer import Trainer
from pairing.builtin.weights import gather_whole, save_model
from pairing.config.comparison import updated
from pairing.probe.loop import train
from pairing.probe.tap import Tap
from pairing.store.events import Scores


def save_and_score(trainer: Trainer, suspect_masters: dict[str, Tensor], num_steps: int, tap: Tap) -> Scores | None:
    job, inputs = trainer.job, trainer.inputs
    models = {"reference": _assemble(trainer, trainer.optimizer.masters)}
    if suspect_masters:
        models["suspect"] = _assemble(trainer, suspect_masters)
    if job.save_models:
        for name, weights in models.items():
            whole = gather_whole(inputs.architecture, weights, trainer.mesh.tp)
            if trainer.mesh.all_ranks.rank == 0:
                save_model(job.save_models / name, job.model, inputs.architecture, whole)
    if not (questions := inputs.test_questions):
        return None
    if suspect_masters:
        models["reseeded"] = _reseeded(trainer, num_steps, tap)
    llamas = {name: Llama(inputs.architecture, weights) for name, weights in models.items()}
    choices = {name: questions.answer(llama, trainer.mesh, tap) for name, llama in llamas.items()}
    accuracy = {name: _agreement(chosen, questions.labels) for name, chosen in choices.items()}
    reference = choices.pop("reference")
    disagreement = {name: 1 - _agreement(chosen, reference) for name, chosen in choices.items()}
    return Scores(questions=len(questions.labels), accuracy=accuracy, disagreement=disagreement)


def _assemble(trainer: Trainer, masters: dict[str, Tensor]) -> dict[str, Tensor]:
    """This rank's tensor-parallel part of a model, in float32."""
    weights = {name: torch.empty_like(each, dtype=torch.float32) for name, each in trainer.model.weights.items()}
    trainer.optimizer.gather(masters, into=weights)
    return weights


def _reseeded(trainer: Trainer, num_steps: int, tap: Tap) -> dict[str, Tensor]:
    """The baseline: how far apart two healthy runs end up, for no reason but their seed."""
    other = Trainer(updated(trainer.job, seed=trainer.job.seed + 1), trainer.inputs, trainer.mesh, trainer.device, tap)
    list(train(other, range(1, num_steps + 1), tap))
    return _assemble(other, other.optimizer.masters)


def _agreement(some: list[int], others: list[int]) -> float:
    return fmean(one == other for one, other in zip(some, others, strict=True))
