"""For an alarm that repeats: whose batch stands out, and where values first stop being finite."""

import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pairing.guarded.copies import is_finite
from pairing.guarded.parallelism import plain_name
from pairing.guarded.user_loop import UserLoop
from pairing.probe.keys import Phase, ProbeKey
from pairing.probe.tap import Tap

_NAMES = {Phase.GRADIENT: "the gradient of {}", Phase.REDUCED: "the summed gradient of {}", Phase.BACKWARD: "the {}"}


class OddValues(Tap):
    """Of one attempt on one rank. It waits for the device at every tensor."""

    def __init__(self, step: int) -> None:
        self._step, self._num_seen = step, 0
        self._losses: dict[int, float] = {}
        self._peaks: dict[int, float] = {}
        self._not_finite: tuple[int, int, str] | None = None
        """Its micro-batch, its place in the attempt, and its name. A weight comes before any micro-batch."""

    def __call__(self, key: ProbeKey, tensor: Tensor) -> Tensor:
        if key.step == self._step and tensor.is_floating_point() and tensor.numel():
            peak = tensor.abs().max().item()
            if key.site == "loss":
                self._losses[key.micro_batch] = tensor.sum().item()
            elif key.phase is Phase.GRADIENT:
                self._peaks[key.micro_batch] = max(self._peaks.get(key.micro_batch, 0), peak)
            micro_batch = max(self._losses, default=0) if key.phase is Phase.REDUCED else key.micro_batch
            self._see(micro_batch, _NAMES.get(key.phase, "the {}").format(key.site), math.isfinite(peak))
        return tensor

    @contextmanager
    def at_every_layer(self, loop: UserLoop) -> Iterator[None]:
        """Hooks are not called inside compiled code, so that runs eagerly."""
        with ExitStack() as stack:
            if "torch._dynamo" in sys.modules:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            for name, each in loop.parameters.items():
                self._see(-1, f"the weight {name}", is_finite(each))
            for name, module in loop.model.named_modules():
                stack.enter_context(module.register_forward_hook(partial(self._on_output, plain_name(name))))
            yield

    def facts(self, loop: UserLoop, *, is_of_the_loss: bool) -> dict[str, Any]:
        """Of all ranks, as the fields of an answer."""
        batches = [each.batch for each in loop.records[self._step].passes]
        is_given = self._not_finite and self._not_finite[0] >= 0 and not is_finite(batches[self._not_finite[0] :][:1])
        mine = self._not_finite and (*self._not_finite, loop.group.rank, is_given)
        ranks = loop.of_all_ranks((mine, self._losses if is_of_the_loss else self._peaks))
        if firsts := [first for first, _ in ranks if first]:
            micro_batch, _, name, rank, is_given = min(firsts)
            batch = {"batch_rank": rank, "micro_batch": micro_batch} if micro_batch >= 0 else {}
            return (
                {"not_finite": name} | batch | ({"detail": "that batch holds a NaN or an infinity"} if is_given else {})
            )
        sizes = {(rank, each): size for rank, (_, found) in enumerate(ranks) for each, size in found.items()}
        highest = max(sizes, key=sizes.__getitem__, default=(None, None))
        return dict(zip(("batch_rank", "micro_batch"), highest, strict=True))

    def _on_output(self, name: str, _: nn.Module, args: object, outputs: object) -> None:
        if torch._C._current_graph_task_id() < 0:
            self._see(
                len(self._losses),
                f"the output of {'layer ' * name[:1].isdigit()}{name or 'the model'}",
                is_finite(outputs),
            )

    def _see(self, micro_batch: int, name: str, is_sound: bool) -> None:
        self._num_seen += 1
        if not (is_sound or self._not_finite):
            self._not_finite = micro_batch, self._num_seen, name
