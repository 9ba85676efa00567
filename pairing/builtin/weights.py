"""Makes, loads and saves the model's weights, and splits them among tensor-parallel ranks."""

import json
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from pairing.builtin.architecture import Architecture, Weight
from pairing.builtin.model_files import find
from pairing.errors import UsageError
from pairing.probe.collectives import Group

INIT_STD = 0.02
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")


def locate(architecture: Architecture, files: Sequence[Path]) -> dict[str, Path]:
    """The file that holds each parameter, once its shape has been checked against the config."""
    found: dict[str, tuple[Path, tuple[int, ...]]] = {}
    for path in files:
        try:
            with safe_open(path, "pt") as file:
                found |= {name: (path, tuple(file.get_slice(name).get_shape())) for name in list(file.keys())}
        except SafetensorError as error:
            raise UsageError(f"{path} is not a whole safetensors file: {error}") from error
    for shape, _, name in architecture.weights().values():
        if name not in found or found[name][1] != shape:
            raise UsageError(f"{files[0].parent}: config.json calls for {name} of shape {shape}, which is not there")
    return {name: found[weight.hugging_face_name][0] for name, weight in architecture.weights().items()}


def initial_weights(
    architecture: Architecture, sources: dict[str, Path], seed: int, tp: Group
) -> Iterator[tuple[str, Tensor]]:
    """This rank's part of each parameter, in float32. The whole is the same in every layout."""
    for index, (name, weight) in enumerate(architecture.weights().items()):
        if sources:
            with safe_open(sources[name], "pt") as file:
                whole = file.get_tensor(weight.hugging_face_name)
        elif len(weight.shape) == 1:
            whole = torch.full(weight.shape, 0.0 if name.endswith(".bias") else 1.0)
        else:
            # NumPy's normals, unlike torch's, do not depend on the CPU's vector instructions.
            normal = np.random.default_rng([seed, index]).standard_normal(weight.shape, dtype=np.float32)
            whole = torch.from_numpy(normal) * INIT_STD
        yield name, _part(whole, weight, tp)


def _part(whole: Tensor, weight: Weight, tp: Group) -> Tensor:
    """A fresh tensor, with rows of zeros at the end where tp does not divide the vocabulary."""
    if weight.split is None:
        return whole.to(torch.float32, copy=True)
    shape = list(weight.shape)
    rows = shape[weight.split] = -(-shape[weight.split] // tp.size)
    mine = whole.movedim(weight.split, 0)[tp.rank * rows :][:rows]
    part = torch.zeros(shape)
    part.movedim(weight.split, 0)[: len(mine)] = mine
    return part


def gather_whole(architecture: Architecture, parts: dict[str, Tensor], tp: Group) -> dict[str, Tensor]:
    """The inverse of the split, on the CPU. Every rank of the group must call it."""
    whole = {}
    for name, (shape, split, _) in architecture.weights().items():
        tensor = parts[name].detach()
        if split is not None:
            tensor = tp.all_gather(tensor.movedim(split, 0))[: shape[split]].movedim(0, split)
        whole[name] = tensor.cpu().contiguous()
    return whole


def save_model(folder: Path, model: str, architecture: Architecture, whole: dict[str, Tensor]) -> None:
    """Writes a folder that `transformers` loads."""
    folder.mkdir(parents=True)
    renamed = {weight.hugging_face_name: whole[name] for name, weight in architecture.weights().items()}
    save_file(renamed, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(architecture.to_config(), indent=2))
    for name in _TOKENIZER_FILES:
        if source := find(model, name):
            shutil.copyfile(source, folder / name)
