"""A user's model and optimizer, as the guards need them: a step that can be computed again, and then committed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from pairing.guarded.changes import Versions, sample_of_state
from pairing.guarded.copies import Buffers, Generators, Settings, Snapshot
from pairing.guarded.module_hooks import ModuleHooks
from pairing.guarded.options import GuardOptions
from pairing.guarded.parallelism import clip_gradients, gradient_norm, is_tensor_parallel, plain_name
from pairing.guarded.probe_hooks import ProbeHooks
from pairing.guarded.step_record import StepRecord, has_float16, nodes_behind
from pairing.probe.collectives import ALONE, Group
from pairing.probe.keys import Phase, ProbeKey
from pairing.probe.loop import Gradients, Totals
from pairing.probe.parts import plain_parts
from pairing.probe.tap import Chain, Tap
from pairing.probe.tensors import unobserved

_T = TypeVar("_T")


class UserLoop:
    """Its `apply` does nothing, which suits a framework that makes the update itself."""

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, scaler: GradScaler | None, group: Group, options: GuardOptions
    ) -> None:
        self.model, self.optimizer, self.scaler = model, optimizer, scaler if scaler and scaler.is_enabled() else None
        self.parameters = _parameters_of(model, optimizer)
        self.device = next(iter(self.parameters.values())).device
        self.group = self.world = group
        self.replicas = ALONE if is_tensor_parallel(model) else group
        self.loss_scale, self.drops_overflows, self.was_changed = 1.0, bool(self.scaler), False
        self.records: dict[int, StepRecord] = {}
        self.observer = Tap()
        """It is shown each probe too."""
        self.modules = ModuleHooks(model, options.guards, options.blocks, options.queries_and_keys, self._at_module)
        self._hooks = ProbeHooks(model, self.parameters, group.size > 1, self.probe)
        self._tap: Tap | None = None
        self._step, self._losses, self._graphs = 0, list[Tensor](), list[int]()

    def begin_step(self, step: int, oldest: int | None) -> StepRecord:
        """It forgets the steps before the `oldest`."""
        self.records = {key: each for key, each in self.records.items() if (oldest or step) <= key < step}
        self.records[step] = StepRecord(Generators(self.device), Settings(self.optimizer))
        self.buffers = Buffers(self.model)
        return self.records[step]

    @contextmanager
    def computing(self, step: int, tap: Tap) -> Iterator[None]:
        """Around the passes of one attempt."""
        self.drop_gradients()
        self.modules.begin()
        self._step, self._tap, self._losses, self._graphs = step, Chain(tap, self.observer), [], []
        try:
            with self._hooks.on():
                yield
        finally:
            self._tap = None

    def note_loss(self, loss: Tensor) -> None:
        """Of each pass, before its backward pass."""
        nodes = nodes_behind(loss)
        if self.loss_scale != 1 and has_float16(nodes):
            raise ValueError("gradient-scaling would overflow float16; use bfloat16, or leave that guard out")
        self._graphs.append(hash(tuple(map(type, nodes))))
        with unobserved():
            self._losses.append(plain_parts(loss)[0].detach().float().sum().to(self.device))
        self.probe(Phase.FORWARD, "loss", loss)

    def probe(self, phase: Phase, site: str, tensor: Tensor) -> None:
        if self._tap:
            # What precedes a loss in the forward pass belongs to the next micro-batch.
            micro_batch = len(self._losses) - (phase is not Phase.FORWARD or site == "loss")
            self._probe_all(self._tap, phase, {site: tensor}, max(micro_batch, 0))

    def gradients(self, tap: Tap) -> Gradients:
        """Once the passes are done."""
        self.modules.check_all_were_seen()
        self.records[self._step].graphs.add(tuple(self._graphs))
        named = {name: each.grad for name, each in self.parameters.items() if each.grad is not None}
        with unobserved():
            shards = {name: plain_parts(each)[-1] for name, each in named.items()}
            if self.loss_scale != 1:
                torch._foreach_mul_(list(shards.values()), 1 / self.loss_scale)
        if self.group.size * len(self._losses) > 1:  # Otherwise they are the very ones that were just probed.
            self._probe_all(Chain(tap, self.observer), Phase.REDUCED, named)
        self._norm = gradient_norm(self.parameters.values())
        loss = torch.stack([torch.zeros((), device=self.device), *self._losses]).sum()
        return Gradients(shards, loss, self._norm.double().square())

    def compute(self, step: int, tap: Tap) -> Gradients:
        """Every attempt but the first."""
        record = self.records[step]
        record.generators.put_back()
        record.settings.put_back()
        if record.writes:
            record.writes.put_back()
        if step == max(self.records):
            self.buffers.put_back()
        torch.clear_autocast_cache()
        with self.computing(step, tap):
            for each in record.passes:
                each()
        return self.gradients(tap)

    def totals(self, gradients: Gradients) -> Totals:
        """The mean of the ranks' losses. Each rank has the whole gradient's norm already."""
        mine = torch.stack([gradients.loss, self._norm.float().to(self.device)])
        losses, norms = self.group.all_gather(mine[None]).cpu().double().T
        return Totals(losses.mean().item(), norms.max().item() / (self.scaler.get_scale() if self.scaler else 1))

    def apply(self, step: int, gradients: Gradients, tap: Tap) -> None: ...

    def of_all_ranks(self, value: _T) -> list[_T]:
        return self.group.gather_objects(value, self.device)

    def drop_gradients(self) -> None:
        for each in self.parameters.values():
            each.grad = None

    def learning_rate(self, step: int) -> float:
        return max(float(group["lr"]) for group in self.optimizer.param_groups)

    def moments(self) -> list[tuple[Tensor, Tensor]]:
        states = [each for each in self.optimizer.state.values() if each]
        with unobserved():
            return [(plain_parts(each["exp_avg"])[0], plain_parts(each["exp_avg_sq"])[0]) for each in states]

    def snapshot(self) -> Snapshot:
        return Snapshot(self.optimizer, self.scaler, self.buffers)

    def restore(self, snapshot: Snapshot) -> None:
        snapshot.put_back()

    def _at_module(self, site: str) -> tuple[Tap, ProbeKey] | None:
        key = ProbeKey(self._step, len(self._losses), Phase.FORWARD, site, 0, self.group.rank)
        return (self._tap, key) if self._tap else None

    def _probe_all(self, tap: Tap, phase: Phase, tensors: dict[str, Tensor], micro_batch: int = 0) -> None:
        with unobserved():
            parts = {
                ProbeKey(self._step, micro_batch, phase, site, number, self.group.rank): part
                for site, tensor in tensors.items()
                for number, part in enumerate(plain_parts(tensor))
            }
            if parts:
                tap.together(parts)


class UpdatingLoop(UserLoop):
    """It makes the update too, so it can go back some steps."""

    clip: float | None = None
    _left_as: Versions | None = None
    _num_steps = _num_groups = 0

    def begin_step(self, step: int, oldest: int | None) -> StepRecord:
        self._num_steps += 1
        earlier = (each for key, record in self.records.items() if key < step for each in record.passes)
        # DDP lays out its buckets anew after its first step, and more than two ranks then add in another order.
        has_new_buckets = self._num_steps == 2 and self.group.size > 2
        if len(self.optimizer.param_groups) != self._num_groups:
            self.parameters |= _parameters_of(nn.Module(), self.optimizer, self.parameters)
            self._num_groups = len(self.optimizer.param_groups)
        now = Versions(self.parameters.values(), self.optimizer)
        writes = now.writes_since(self._left_as) if self._left_as else None
        self.was_changed = has_new_buckets or writes is None or not all(each.is_intact for each in earlier)
        (record := super().begin_step(step, oldest)).writes = writes
        return record

    def end_step(self) -> None:
        self._left_as = Versions(self.parameters.values(), self.optimizer)

    def apply(self, step: int, gradients: Gradients, tap: Tap) -> None:
        parameters = self.parameters.values()
        self._probe_all(tap, Phase.INPUT, sample_of_state(self.optimizer))
        if self.clip and self.scaler:
            self.scaler.unscale_(self.optimizer)
            self._norm = gradient_norm(parameters)
        if self.clip:
            clip_gradients(parameters, self.clip, self._norm)
        if self.scaler:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        else:
            self.optimizer.step()
        self._probe_all(tap, Phase.UPDATE, {name: x for name, x in self.parameters.items() if x.grad is not None})


def _parameters_of(model: nn.Module, optimizer: Optimizer, known: dict[str, Tensor] | None = None) -> dict[str, Tensor]:
    """With those that only the optimizer has."""
    named: dict[str, Tensor] = known or {plain_name(name): each for name, each in model.named_parameters()}
    listed = set(named.values())
    others = (each for group in optimizer.param_groups for each in group["params"] if each not in listed)
    return named | {f"parameter {number}": each for number, each in enumerate(others, len(named))}
