"""`Guarded`: the guards around a training step of the user's own."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Self

from torch import Tensor, nn
from torch.amp import GradScaler
from torch.distributed import ProcessGroup
from torch.optim import LBFGS, Optimizer

from pairing.guarded.guarded_job import GuardedJob
from pairing.guarded.options import Folder, GuardOptions, Names
from pairing.guarded.parallelism import group_of
from pairing.guarded.step_record import Pass
from pairing.guarded.user_loop import UpdatingLoop
from pairing.guards.alarms import Alarm

_SNAPSHOT_EVERY = 20


class Guarded:
    """Takes a model's optimizer steps under guard. Every rank makes one, once the model is wrapped or sharded.

    Args:
        model: The model as it is called, such as its DDP wrapper.
        optimizer: It is stepped here. A learning-rate schedule is stepped by the caller.
        guards: By default loss-spike and gradient-spike, and for Adam also update-monitor.
        clip: The largest gradient norm.
        scaler: The GradScaler of a float16 job. It is scaled, stepped and updated here.
        out: The run folder. By default a new one under runs/.
        snapshot_every: Steps between copies of the weights and the optimizer's state to the host. 0 takes none.
            By default 20, or 0 if the optimizer has step hooks, which a replay of earlier steps would call again.
        blocks: For residual-gain, patterns of module names, such as "layers.*".
        queries_and_keys: For qk-recompute, the same, such as "attn.wq".
        group: The ranks that take this step together. By default all.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        guards: Names = None,
        clip: float | None = None,
        *,
        scaler: GradScaler | None = None,
        out: Folder = None,
        snapshot_every: int | None = None,
        blocks: Names = None,
        queries_and_keys: Names = None,
        group: ProcessGroup | None = None,
    ) -> None:
        if clip is not None and not clip >= 0:
            raise ValueError(f"clip={clip} is no gradient norm; give a positive number, or None")
        _check_optimizer(model, optimizer)
        if snapshot_every is None:
            has_hooks = any(getattr(optimizer, f"_optimizer_step_{when}_hooks", None) for when in ("pre", "post"))
            snapshot_every = 0 if has_hooks else _SNAPSHOT_EVERY
        options = GuardOptions.of(guards, blocks, queries_and_keys, snapshot_every, out)
        options = options.fitted_to(model, optimizer, has_scaler=bool(scaler and scaler.is_enabled()))
        self._loop = UpdatingLoop(model, optimizer, scaler, group_of(group), options)
        self._loop.clip, self._job = clip, GuardedJob(self._loop, options)
        self.alarms: list[Alarm] = self._job.alarms
        """All so far, and the same on every rank."""
        self.folder: Path = self._job.folder

    def step(self, loss_of: Callable[..., Tensor], *batch: Any) -> float:
        """Computes `loss_of(*batch)`, its gradients and the update, and returns this rank's loss.

        A replay calls it again, for earlier steps too. So pass all that changes between steps here, and do not close
        over it.
        """
        return self._step(loss_of, [batch])

    def accumulate(self, loss_of: Callable[..., Tensor], micro_batches: Iterable[Any], *shared: Any) -> float:
        """One step on the mean of `loss_of(micro_batch, *shared)` over the micro-batches, which it returns."""
        if not (batches := [(each, *shared) for each in micro_batches]):
            raise ValueError("accumulate needs at least one micro-batch")
        return self._step(loss_of, batches)

    def state_dict(self) -> dict[str, str]:
        """The step count, the alarms and what the guards have learned. One rank's will do for all."""
        return self._job.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, str]) -> None:
        self._job.load_state_dict(state_dict)

    def close(self) -> None:
        """Ends the run, and writes its result. Otherwise that is done when Python exits."""
        self._job.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._job.close(error)

    def _step(self, loss_of: Callable[..., Tensor], batches: Sequence[tuple[Any, ...]]) -> float:
        if not callable(loss_of):
            raise TypeError("give a function that computes the loss, and not the loss: a replay must call it again")
        self._job.begin_step()
        try:
            for number, batch in enumerate(batches, start=1):
                run = partial(_forward_and_backward, self._loop, loss_of, number, len(batches))
                self._job.add(Pass(run, *batch, code=loss_of))()
        finally:
            self._job.abandon_step()
        loss, _ = self._job.end_step()
        self._loop.end_step()
        return loss


def _check_optimizer(model: object, optimizer: object) -> None:
    if not (isinstance(model, nn.Module) and isinstance(optimizer, Optimizer)):
        given = f"{type(model).__name__} and {type(optimizer).__name__}"
        raise TypeError(f"Guarded takes a model and then one optimizer, and was given {given}")
    if isinstance(optimizer, LBFGS):
        raise ValueError("L-BFGS computes the loss several times in a step; use `pairing watch` for this job")
    if set(model.parameters()).isdisjoint(each for group in optimizer.param_groups for each in group["params"]):
        raise ValueError("that optimizer has none of this model's parameters; make it after the model is sharded")


def _forward_and_backward(
    loop: UpdatingLoop, loss_of: Callable[..., Tensor], number: int, num_passes: int, *batch: Any
) -> None:
    no_sync: Any = getattr(loop.model, "no_sync", nullcontext) if number < num_passes else nullcontext
    with no_sync():
        if not (isinstance(loss := loss_of(*batch), Tensor) and loss.requires_grad and loss.numel() == 1):
            raise ValueError("loss_of must return the loss as a tensor of one element, and not call backward itself")
        loop.note_loss(loss := loss / num_passes if num_passes > 1 else loss)
        scaled = loop.scaler.scale(loss) if loop.scaler else loss * loop.loss_scale if loop.loss_scale != 1 else loss
        scaled.backward()
