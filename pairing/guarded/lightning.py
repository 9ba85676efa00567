"""Guards for Lightning: `Trainer(callbacks=[GuardCallback()])`."""

from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor

from pairing.guarded.framework import FrameworkGuards
from pairing.guarded.guarded_job import GuardedJob
from pairing.guarded.step_record import Pass
from pairing.patching import with_attribute


class GuardCallback(FrameworkGuards, Callback):
    """It checks a step after its last backward pass, before the gradients are unscaled or clipped."""

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        if not module.automatic_optimization or trainer.strategy.handles_gradient_accumulation:
            why = "with manual optimization or DeepSpeed, no hook can compute a step again"
            raise ValueError(f"{why}; use `pairing watch` for this job")
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        self._start(module, trainer.optimizers[0], scaler, trainer.global_step)

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, batch: Any, batch_idx: int) -> None:
        job = self._job
        assert job
        if not job.is_in_a_step:
            job.begin_step()
        takes_index = is_param_in_hook_signature(module.training_step, "batch_idx", min_args=2)
        run = partial(_forward_and_backward, job, trainer, trainer.fit_loop._should_accumulate())
        job.add(Pass(run, batch, *([batch_idx] if takes_index else []), code=module.training_step))

    def on_before_backward(self, trainer: Trainer, module: LightningModule, loss: Tensor) -> None:
        if self._job:
            _note_loss(self._job, loss)

    def on_after_backward(self, trainer: Trainer, module: LightningModule) -> None:
        if not trainer.fit_loop._should_accumulate():
            self._end_step()

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: Any, **__: Any) -> None:
        """A `training_step` that returns None has no backward pass."""
        if self._job and self._job.is_in_a_step and not trainer.fit_loop._should_accumulate():
            self._job.abandon_step()
            self._job.steps_done += 1

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self._job:
            self._job.close()

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        if self._job:
            self._job.close(exception)


def _forward_and_backward(job: GuardedJob, trainer: Trainer, accumulates: bool, *arguments: Any) -> None:
    """Only for a replay, which logs nothing and calls no other callback."""
    module, strategy = trainer.lightning_module, trainer.strategy
    with ExitStack() as stack:
        stack.enter_context(with_attribute(module, "log", lambda *_, **__: None))
        if accumulates and isinstance(strategy, ParallelStrategy):
            stack.enter_context(strategy.block_backward_sync())
        if (output := strategy.training_step(*arguments)) is not None:
            loss = (output if isinstance(output, Tensor) else output["loss"]) / trainer.accumulate_grad_batches
            _note_loss(job, loss := job.loop.scaler.scale(loss) if job.loop.scaler else loss)
            module.backward(loss)


def _note_loss(job: GuardedJob, loss: Tensor) -> None:
    """Lightning's hook is given the loss once it is scaled."""
    job.loop.note_loss(loss / job.loop.scaler.get_scale() if job.loop.scaler else loss)
