"""One rank's master weights, moments and guards on disk. A checkpoint counts only once the run's events name it."""

import os
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from pairing.builtin.trainer import Trainer
from pairing.errors import UsageError
from pairing.guards.stepper import GuardedStepper
from pairing.probe.digest import digest_of_all
from pairing.probe.tensors import memory_of


class Checkpoints:
    def __init__(self, folder: Path, owner: str, trainer: Trainer, guards: GuardedStepper | None) -> None:
        self._folder, self._owner, self._trainer, self._guards = folder, owner, trainer, guards

    def save(self, step: int, keep: int) -> int:
        """Removes this rank's others, but for step `keep`. Returns the digest of what it saved."""
        self._folder.mkdir(parents=True, exist_ok=True)
        for path in set(self._folder.glob(self._path("*").name)) - {self._path(keep)}:
            path.unlink()
        try:
            save_file(state := self._state(), self._path(step))
        except SafetensorError as error:
            raise OSError(f"cannot write {self._path(step)}: {error}") from error
        with self._path(step).open("rb") as file:
            os.fsync(file.fileno())
        return digest_of_all(state.values())

    def restore(self, step: int, expected_digest: int) -> None:
        try:
            stored = load_file(self._path(step))
            is_whole = digest_of_all(stored[name] for name in self._state()) == expected_digest
        except (OSError, SafetensorError, KeyError):
            is_whole = False
        if not is_whole:
            raise UsageError(f"the checkpoint {self._path(step)} is missing or damaged; start a new run")
        self._trainer.restore(stored)
        if self._guards:
            self._guards.recall(bytes(memory_of(stored["guards"])).decode())

    def _state(self) -> dict[str, Tensor]:
        if not self._guards:
            return self._trainer.state()
        memory = torch.frombuffer(bytearray(self._guards.memory().encode()), dtype=torch.uint8)
        return self._trainer.state() | {"guards": memory}

    def _path(self, step: int | str) -> Path:
        return self._folder / f"{self._owner}-step{step}.safetensors"
