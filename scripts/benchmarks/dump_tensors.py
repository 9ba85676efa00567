"""Runs one side of a change alone, and saves to $DUMP what a test with `assert_close` would compare, in order."""

import os
import sys
from collections import Counter
from functools import partial

import torch

sys.path.insert(0, os.path.join(os.path.dirname(__file__), "..", "..", "tests", "scripts"))
from changed import start, train

tensors, seen, models, steps = {}, Counter(), [], [1]


def keep(place, value):
    tensor = value[0] if isinstance(value, tuple) else getattr(value, "logits", value)
    if isinstance(tensor, torch.Tensor):
        seen[steps[-1], place] += 1
        tensors[steps[-1], place, seen[steps[-1], place]] = tensor.detach().clone()


def keep_forward(name, module, inputs, output):
    keep(f"forward {name}", output)


def keep_backward(name, module, of_inputs, of_outputs):
    keep(f"backward {name}", of_inputs)


def hook(model):
    """Hooks inside a compiled model would change its graphs."""
    models.append(model)
    model.register_forward_pre_hook(lambda _, inputs: keep(f"input {type(model).__name__}", inputs or None))
    for name, module in [("model", model)] if "compiled" in sys.argv else model.named_modules():
        module.register_forward_hook(partial(keep_forward, name))
        if not list(module.children()):
            module.register_full_backward_hook(partial(keep_backward, name))


def end_step(loss):
    """The loss goes before the backward pass."""
    late = {key: tensors.pop(key) for key in list(tensors) if key[0] == steps[-1] and key[1].startswith("backward")}
    keep("forward loss", loss)
    tensors.update(late)
    for name, weight in models[0].named_parameters():
        keep(f"reduced {name}", weight.grad)
    for name, value in models[0].state_dict().items():
        keep(f"update {name}", value)
    steps.append(steps[-1] + 1)


start(sys.argv)
train(*sys.argv[1:], steps=3, on_model=hook, on_step=end_step)
if os.environ.get("RANK", "0") == "0":
    torch.save(tensors, os.environ["DUMP"])
