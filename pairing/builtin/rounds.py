"""The built-in job as short rounds, each from weights of its own, so that a fault in one spoils no other."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from pairing.builtin.flow import Flow
from pairing.builtin.normals import Normals
from pairing.builtin.operator_round import run_operators
from pairing.builtin.round_plan import Round, place_of, round_at
from pairing.builtin.trainer import Trainer
from pairing.builtin.weights import INIT_STD, initial_weights
from pairing.builtin.zero import States
from pairing.probe.keys import Phase
from pairing.probe.loop import Gradients
from pairing.probe.tap import Tap
from pairing.probe.tensors import unobserved

_LARGEST_GAIN = 4
"""On every matrix. Beyond it, attention saturates and float16 overflows."""
_INTO_THE_RESIDUAL = ("embed.weight", "value.weight", "up.weight")
"""The residual stream is linear in these, and is normalised before each use. So they can take any scale."""


class RoundTrainer(Trainer):
    """The last round's state stays until a round's first `apply`, so `compute` still changes nothing."""

    def compute(self, step: int, tap: Tap) -> Gradients:
        (this_round, step_in_round), flow = self._round_of(step), Flow(self.mesh, tap, step)
        if this_round.type == "operators":
            normals = Normals([self.job.seed, this_round.number, self.mesh.all_ranks.rank, step_in_round], self.device)
            for site, result in run_operators(normals, this_round.scale, self.device):
                flow.watch(Phase.FORWARD, site, result)
            return Gradients({}, *torch.zeros(2, device=self.device))
        if step_in_round > 1:
            return self._gradients(self.model, flow)
        with unobserved():  # Attribution takes them as inputs, like the weights of any other step.
            weights = dict(self._first_weights(this_round, getattr(torch, this_round.type)))
        trainable = {name: weight.requires_grad_() for name, weight in weights.items()}
        return self._gradients(replace(self.model, weights=trainable), flow)

    def apply(self, step: int, gradients: Gradients, tap: Tap) -> None:
        this_round, step_in_round = self._round_of(step)
        if this_round.type == "operators":
            return
        if step_in_round == 1:
            for name, weight in self._first_weights(this_round, torch.float32):
                self.optimizer.start_again(name, weight)
                # The update's all-gather fills it.
                self.model.weights[name] = weight.to(getattr(torch, this_round.type)).requires_grad_()
        super().apply(step, gradients, tap)

    def update(self, step: int, shards: dict[str, Tensor], total_square: Callable[[], Tensor], states: States) -> None:
        super().update(self._round_of(step)[1], shards, total_square, states)

    def learning_rate(self, step: int) -> float:
        return self.peak_learning_rate

    def has_loss(self, step: int) -> bool:
        return self._round_of(step)[0].type != "operators"

    def _tokens(self, step: int, count: int) -> Tensor:
        this_round, step_in_round = self._round_of(step)
        return super()._tokens((this_round.number - 1) * self.job.steps_per_round + step_in_round, count)

    def _round_of(self, step: int) -> tuple[Round, int]:
        place, step_in_round = place_of(self.job, step)
        return round_at(self.job, place), step_in_round

    def _first_weights(self, this_round: Round, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        if sources := self.inputs.weight_sources:  # Pretrained weights keep their scale.
            for name, weight in initial_weights(self.inputs.architecture, sources, self.job.seed, self.mesh.tp):
                yield name, weight.to(self.device, dtype)
            return
        normals = Normals([self.job.seed, this_round.number, self.mesh.tp.rank], self.device)
        gain = min(max(this_round.scale, 1 / _LARGEST_GAIN), _LARGEST_GAIN)
        for name, like in self.model.weights.items():
            if like.dim() == 1:
                yield name, torch.full_like(like, 0.0 if name.endswith(".bias") else 1.0, dtype=dtype)
            else:
                takes_any_scale = name.endswith(_INTO_THE_RESIDUAL) and this_round.type != "float16"
                yield name, normals.draw(like.shape, INIT_STD * (this_round.scale if takes_any_scale else gain), dtype)
