"""Guards for the `transformers` Trainer: `trainer.add_callback(GuardCallback(trainer))`."""

from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer, TrainerCallback

from pairing.guarded.framework import FrameworkGuards
from pairing.guarded.guarded_job import GuardedJob
from pairing.guarded.options import Folder, Names
from pairing.guarded.step_record import Pass
from pairing.patching import with_attribute

_STATE = "pairing"


class GuardCallback(FrameworkGuards, TrainerCallback):
    """No callback's hook is given the batch, so this one wraps the trainer's `training_step` while it trains."""

    def __init__(
        self,
        trainer: Trainer,
        guards: Names = None,
        *,
        out: Folder = None,
        blocks: Names = None,
        queries_and_keys: Names = None,
    ) -> None:
        super().__init__(guards, out=out, blocks=blocks, queries_and_keys=queries_and_keys)
        if trainer.is_deepspeed_enabled:
            raise ValueError("DeepSpeed updates the weights in its backward pass; use `pairing watch` for this job")
        self._trainer, self._training = trainer, ExitStack()
        self._total: Tensor | float = 0.0

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._training.close()
        trainer, accelerator = self._trainer, self._trainer.accelerator
        if state.global_step:
            self.load_state_dict(state.stateful_callbacks.get(_STATE, {}))
        assert trainer.model and trainer.optimizer
        job = self._start(trainer.model, trainer.optimizer, accelerator.scaler, state.global_step)
        self._training.callback(job.close)
        step, backward = partial(self._step, job, trainer.training_step), partial(_backward, job, accelerator.backward)
        self._training.enter_context(with_attribute(trainer, "training_step", step))
        self._training.enter_context(with_attribute(accelerator, "backward", backward))

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if control.should_save or control.should_evaluate:
            state.stateful_callbacks[_STATE] = self.state_dict()

    on_epoch_end = on_step_end

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._training.close()

    def _step(self, job: GuardedJob, training_step: Any, model: nn.Module, *inputs: Any, **kwargs: Any) -> Tensor:
        accelerator, is_last = self._trainer.accelerator, self._trainer.accelerator.sync_gradients
        syncs = is_last or accelerator.gradient_state.plugin_kwargs.get("sync_each_batch")
        if not job.is_in_a_step:
            job.begin_step()
            self._total = 0.0

        def run(*batch: Any) -> Any:
            """The Trainer itself puts off the sum over ranks in the first attempt."""
            with nullcontext() if syncs or job.is_in_a_step else accelerator.no_sync(model):
                return training_step(model, *batch, **kwargs)

        loss: Tensor = job.add(Pass(run, *inputs, code=self._trainer.compute_loss))()
        # The Trainer logs the sum of what it is returned, and that is to be the loss of the attempt that was kept.
        self._total += loss
        if not is_last:
            return loss.new_zeros(())
        num_alarms, kept = len(job.alarms), self._end_step()
        return torch.as_tensor(self._total) if len(job.alarms) == num_alarms else loss.new_tensor(kept)


def _backward(job: GuardedJob, backward: Any, loss: Tensor, **kwargs: Any) -> None:
    job.loop.note_loss(loss)
    backward(loss, **kwargs)
