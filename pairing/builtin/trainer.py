"""The training step, in two halves: `compute` changes nothing and can be replayed; `apply` commits."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from pairing.builtin.flow import Flow
from pairing.builtin.inputs import JobInputs
from pairing.builtin.mesh import Mesh
from pairing.builtin.model import Llama
from pairing.builtin.weights import initial_weights
from pairing.builtin.zero import ShardedAdamW, States
from pairing.config.job import Job
from pairing.probe.keys import Phase
from pairing.probe.loop import Gradients, Totals, sum_of_squares
from pairing.probe.tap import Tap, Tensors
from pairing.probe.tensors import is_lazy
from pairing.probe.transfers import start_work, to_device

FLOAT16_LOSS_SCALE = 1024.0
"""Fixed, so that a step depends on no earlier overflow, and can be replayed. An element that overflows counts as 0."""


class Trainer:
    drops_overflows = was_changed = False

    def __init__(self, job: Job, inputs: JobInputs, mesh: Mesh, device: torch.device, tap: Tap) -> None:
        self.job, self.inputs, self.mesh, self.device = job, inputs, mesh, device
        self.group, self.world, self.replicas = mesh.all_ranks, mesh.world, mesh.dp
        self.replica = mesh.dp.rank
        """Whose share of each batch this rank takes."""
        self.loss_scale = 1.0
        flow = Flow(mesh, tap, step=0)
        parts = initial_weights(inputs.architecture, inputs.weight_sources, job.seed, mesh.tp)
        initial = flow.watch_all(Phase.INIT, {name: weight.to(device) for name, weight in parts})
        self.optimizer = ShardedAdamW(job, inputs.architecture, mesh, initial)
        dtype = getattr(torch, job.dtype)
        weights = {name: weight.detach().to(dtype).requires_grad_() for name, weight in initial.items()}
        self.model = Llama(inputs.architecture, weights)
        start_work(device)

    def compute(self, step: int, tap: Tap) -> Gradients:
        gradients = self._gradients(self.model, Flow(self.mesh, tap, step))
        if not self.job.sam_rho:
            return gradients
        gradients = self.resolve(step, gradients, tap)
        reach = self.job.sam_rho / (self.world.sum(gradients.square).sqrt() + 1e-12)
        uphill = {name: torch.empty_like(weight).requires_grad_() for name, weight in self.model.weights.items()}
        masters = self.optimizer.masters
        self.optimizer.gather({name: masters[name] + reach * each for name, each in gradients.shards.items()}, uphill)
        again = self._gradients(replace(self.model, weights=uphill), Flow(self.mesh, tap, step, occurrence=1))
        return replace(again, loss=gradients.loss)

    def _gradients(self, model: Llama, flow: Flow) -> Gradients:
        job, dataset, weights = self.job, self.inputs.dataset, model.weights
        num_batches = job.dp * job.micro_batches
        batches = self._tokens(flow.step, num_batches * job.batch_size).chunk(num_batches, dim=1)
        total_loss = torch.zeros((), device=self.device)
        sums: dict[str, Tensor] = {}
        is_float16 = weights["embed.weight"].dtype is torch.float16
        scale = FLOAT16_LOSS_SCALE if is_float16 else self.loss_scale
        for micro_batch, mine in enumerate(batches[self.replica * job.micro_batches :][: job.micro_batches]):
            part = replace(flow, micro_batch=micro_batch)
            tokens = part.watch(Phase.INPUT, "tokens", to_device(mine.contiguous(), self.device))
            token_losses = model.token_losses(dataset.batch(tokens), part, job.z_loss)
            loss = part.probe("loss", dataset.loss(tokens, token_losses, self.mesh.tp) / num_batches, backward=False)
            gradients = torch.autograd.grad(loss * scale, list(weights.values()))
            for name, gradient in zip(weights, gradients, strict=True):
                sums[name] = sums[name].add_(gradient) if micro_batch else gradient.float()
            total_loss += loss.detach()

        if is_float16:
            for gradient in sums.values():
                gradient.div_(scale).nan_to_num_(0, 0, 0)
        shards = flow.watch_all(Phase.REDUCED, self.optimizer.reduce(flow.watch_all(Phase.GRADIENT, sums)))
        if self.loss_scale != 1:
            torch._foreach_mul_(list(shards.values()), 1 / self.loss_scale)
        return Gradients(shards, total_loss, sum_of_squares(list(shards.values())))

    def _tokens(self, step: int, count: int) -> Tensor:
        job, tokens = self.job, self.inputs.dataset.draw(self.job.seed, step, count)
        if step >= job.seq_len_warmup:
            return tokens
        # In multiples of 8, so that layouts of up to 8 tensor-parallel ranks see the same batches.
        unit = math.lcm(8, job.tp)
        return tokens[: math.ceil(job.seq_len * step / job.seq_len_warmup / unit) * unit + 1]

    def apply(self, step: int, gradients: Gradients, tap: Tap) -> None:
        by_name = {name: self.optimizer.state_of(name) for name in gradients.shards}
        self.update(step, gradients.shards, lambda: self.world.sum(gradients.square), by_name)
        flow = Flow(self.mesh, tap, step)
        states = {flow.key(Phase.UPDATE, name, part): tensor for (name, part), tensor in self.optimizer.state().items()}
        self.overwrite_state({key: kept for key, kept in tap.together(states).items() if kept is not states[key]})
        self.gather_weights()

    def update(self, step: int, shards: dict[str, Tensor], total_square: Callable[[], Tensor], states: States) -> None:
        """The arithmetic of `apply`. It writes to the shards and the states that it is given."""
        if self.job.clip:
            scale = (self.job.clip / (total_square().sqrt() + 1e-6)).clamp(max=1)
            torch._foreach_mul_(list(shards.values()), scale)
        self.optimizer.step(step, self.learning_rate(step), shards, states)

    def resolve(self, step: int, gradients: Gradients, tap: Tap) -> Gradients:
        """On XLA the square is always taken again, so that an overwrite changes nothing that is compiled."""
        overwrites = {key.site: shard for key, shard in tap.resolve(step).items()}
        if not overwrites and not is_lazy(gradients.square):
            return gradients
        shards = gradients.shards | overwrites
        resolved = Gradients(shards, gradients.loss, sum_of_squares(list(shards.values())))
        start_work(self.device)
        return resolved

    def overwrite_state(self, updated: Tensors) -> None:
        for key, tensor in updated.items():
            self.optimizer.state_of(key.site)[key.occurrence].copy_(tensor)

    def gather_weights(self) -> None:
        self.optimizer.gather(self.optimizer.masters, into=self.model.weights)
        start_work(self.device)  # On XLA, each attempt at the next step is then the same graph.

    def totals(self, gradients: Gradients) -> Totals:
        loss, square = self.world.sum(torch.stack([gradients.loss, gradients.square])).tolist()
        return Totals(loss, math.sqrt(square))

    def moments(self) -> list[tuple[Tensor, Tensor]]:
        return [self.optimizer.state_of(name)[1:] for name in self.optimizer.masters]

    def state(self) -> dict[str, Tensor]:
        """All that this rank must keep to go on later."""
        parts = ("master", "first_moment", "second_moment")
        return {f"{name}/{parts[part]}": tensor for (name, part), tensor in self.optimizer.state().items()}

    def snapshot(self) -> dict[str, Tensor]:
        return {name: tensor.clone() for name, tensor in self.state().items()}

    def restore(self, snapshot: dict[str, Tensor]) -> None:
        for name, tensor in self.state().items():
            tensor.copy_(snapshot[name])
        self.gather_weights()

    def has_loss(self, step: int) -> bool:
        return True

    @property
    def peak_learning_rate(self) -> float:
        return self.job.lr or (5e-5 if self.inputs.weight_sources else 1e-3)

    def learning_rate(self, step: int) -> float:
        job, peak = self.job, self.peak_learning_rate
        if step <= job.warmup_steps:
            return peak * step / job.warmup_steps
        if job.planned_steps is None:
            return peak
        progress = (step - job.warmup_steps) / (job.planned_steps - job.warmup_steps)
        left = (1 + math.cos(math.pi * progress)) / 2 if job.schedule == "cosine" else 1 - progress
        return peak * (0.1 + 0.9 * left)
