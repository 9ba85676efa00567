"""Scores and saves both final models on the reference, out of reach of the suspect's faults."""

from statistics import fmean

import torch
from torch import Tensor

from pairing.probe.digest import digest
from pairing.probe.keys import Role
from pairing.probe.tensors import keep
from pairing.protocol import pairing_pb2 as pb
from pairing.worker.session import Session
from pairing.workload.choices import Choices
from pairing.workload.model import Llama
from pairing.workload.trainer import Trainer
from pairing.workload.weights import gather_whole, save_model


def save_and_score(trainer: Trainer, session: Session, num_steps: int) -> None:
    job, inputs = trainer.job, trainer.inputs
    if not (job.save_models or inputs.test_questions):
        return
    if session.plan.role is Role.SUSPECT:
        for shard in trainer.optimizer.masters.values():
            session.exchange.publisher.publish(0, digest(shard), keep(shard, copy=False))
        session.exchange.publisher.end_stage()
        return

    models = {"reference": _assemble(trainer, trainer.optimizer.masters)}
    if session.plan.paired:
        models["suspect"] = _assemble(trainer, _suspect_masters(trainer, session))
    if job.save_models:
        for name, weights in models.items():
            whole = gather_whole(inputs.architecture, weights, trainer.mesh.tp)
            if session.rank == 0:
                save_model(job.save_models / name, job.model, inputs.architecture, whole)
    if inputs.test_questions:
        if session.plan.paired:
            models["reseeded"] = _reseeded(trainer, session, num_steps)
        _score(trainer, session, inputs.test_questions, models)


def _suspect_masters(trainer: Trainer, session: Session) -> dict[str, Tensor]:
    subscriber, masters = session.exchange.subscriber, {}
    for name, ours in trainer.optimizer.masters.items():
        theirs = subscriber.next()
        assert theirs, "the handshake has shown that both sides have the same parameters"
        masters[name] = ours if theirs.digest == digest(ours) else subscriber.fetch(theirs, ours).to(ours.device)
        subscriber.passed(ours.nbytes)
    subscriber.end_stage()
    return masters


def _assemble(trainer: Trainer, masters: dict[str, Tensor]) -> dict[str, Tensor]:
    """This rank's tensor-parallel part of a model, in float32."""
    weights = {name: torch.empty_like(each, dtype=torch.float32) for name, each in trainer.model.weights.items()}
    trainer.optimizer.gather(masters, into=weights)
    return weights


def _reseeded(trainer: Trainer, session: Session, num_steps: int) -> dict[str, Tensor]:
    """The yardstick: how far apart two healthy runs end up, for no reason but their seed."""
    job, tap = trainer.job.model_copy(update={"seed": trainer.job.seed + 1}), session.progress
    other = Trainer(job, trainer.inputs, trainer.mesh, trainer.device, tap)
    for step in range(1, num_steps + 1):
        other.apply(step, other.compute(step, tap), tap)
    return _assemble(other, other.optimizer.masters)


def _score(trainer: Trainer, session: Session, questions: Choices, models: dict[str, dict[str, Tensor]]) -> None:
    choices = {
        name: questions.answer(Llama(trainer.inputs.architecture, weights), trainer.mesh, session.progress)
        for name, weights in models.items()
    }
    labels = questions.labels

    def agreement(some: list[int], others: list[int]) -> float:
        return fmean(one == other for one, other in zip(some, others, strict=True))

    scores = pb.Scores(
        questions=len(labels),
        accuracy={name: agreement(chosen, labels) for name, chosen in choices.items()},
        disagreement={
            name: 1 - agreement(chosen, choices["reference"]) for name, chosen in choices.items() if name != "reference"
        },
    )
    if session.rank == 0:
        session.send(pb.Message(scores=scores))
