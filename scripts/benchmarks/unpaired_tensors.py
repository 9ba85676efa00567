"""Runs one side of a change alone, and keeps what a test with `assert_close` would compare. As a script, in $DUMP."""

import os
import runpy
import sys
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

import torch
from torch import nn

Tensors = dict[tuple[int, str, int], torch.Tensor]
"""By step, place and occurrence, in order."""
_SCRIPT = Path(__file__).parents[2] / "tests" / "scripts" / "changed.py"


class _Keeper:
    def __init__(self, is_compiled: bool) -> None:
        self.tensors: Tensors = {}
        self._is_compiled, self._step, self._seen = is_compiled, 1, Counter[str]()
        self._gradients: list[tuple[str, object]] = []

    def hook(self, model: nn.Module) -> None:
        """Hooks inside a compiled model would change its graphs."""
        self._model = model
        model.register_forward_pre_hook(lambda _, inputs: self._keep(f"input {type(model).__name__}", inputs or None))
        for name, module in [("", model)] if self._is_compiled else model.named_modules():
            module.register_forward_hook(partial(self._after_forward, name))
            if not list(module.children()):
                module.register_full_backward_hook(partial(self._after_backward, name))

    def end_step(self, loss: torch.Tensor) -> None:
        reduced = ((f"reduced {name}", each.grad) for name, each in self._model.named_parameters())
        updated = ((f"update {name}", each) for name, each in self._model.state_dict().items())
        for place, value in (("forward loss", loss), *self._gradients, *reduced, *updated):
            self._keep(place, value)
        self._step, self._seen, self._gradients = self._step + 1, Counter(), []

    def _after_forward(self, name: str, _module: nn.Module, _inputs: object, output: object) -> None:
        self._keep(f"forward {name}", output)

    def _after_backward(self, name: str, _module: nn.Module, of_inputs: tuple, _of_outputs: tuple) -> None:
        self._gradients.append((f"backward {name}", of_inputs or None))

    def _keep(self, place: str, value: object) -> None:
        if isinstance(
            tensor := value[0] if isinstance(value, tuple) else getattr(value, "logits", value), torch.Tensor
        ):
            self._seen[place] += 1
            self.tensors[self._step, place, self._seen[place]] = tensor.detach().clone()


def of(model: str, *changes: str) -> Tensors:
    script, keeper = runpy.run_path(str(_SCRIPT)), _Keeper("compiled" in changes)
    warnings.filterwarnings("ignore", "Full backward hook is firing")  # For the first module, as is wanted.
    script["start"](changes)
    script["train"](model, *changes, steps=3, on_model=keeper.hook, on_step=keeper.end_step)
    return keeper.tensors


if __name__ == "__main__":
    tensors = of(*sys.argv[1:])
    if os.environ.get("RANK", "0") == "0":
        torch.save(tensors, os.environ["DUMP"])
