"""After a mismatch, finds the tensors of a rank's state that changed while nothing should have written to them."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from pairing.builtin.job_workload import Corrupted
from pairing.builtin.trainer import Trainer
from pairing.probe.digest import Digests, digest, digest_on_host

_PARTS = ("master weight", "first moment", "second moment")


class StateCheck:
    def __init__(self, trainer: Trainer, last_digests: Mapping[tuple[str, int], int]) -> None:
        """`last_digests` follows the updates. Until the first, the state is checked against how it is now."""
        self._trainer, self._last_digests = trainer, last_digests
        digests = Digests()
        self._initial_digests = {key: digests.add(tensor) for key, tensor in self._state().items()}
        digests.launch()

    def __call__(self) -> list[Corrupted]:
        """Every rank of a side must call this together."""
        trainer, found = self._trainer, list(self._optimizer_state())
        # A master that has changed would make every rank's copy of that weight look wrong.
        masters_changed = torch.tensor(float(any(each.part == _PARTS[0] for each in found)), device=trainer.device)
        if not trainer.mesh.world.sum(masters_changed).item():
            found += self._working_weights()
        return found

    def _state(self) -> dict[tuple[str, int], Tensor]:
        optimizer = self._trainer.optimizer
        return {(name, part): each for name in optimizer.masters for part, each in enumerate(optimizer.state_of(name))}

    def _optimizer_state(self) -> Iterator[Corrupted]:
        for (name, part), tensor in self._state().items():
            if _has_changed(tensor, int((self._last_digests or self._initial_digests)[name, part])):
                yield Corrupted(rank=self._trainer.mesh.all_ranks.rank, site=name, part=_PARTS[part])

    def _working_weights(self) -> Iterator[Corrupted]:
        working = self._trainer.model.weights
        for name, gathered in self._trainer.optimizer.gather_afresh(like=working):
            if _has_changed(working[name].detach(), digest(gathered)):
                yield Corrupted(rank=self._trainer.mesh.all_ranks.rank, site=name, part="working weight")


def _has_changed(tensor: Tensor, expected: int) -> bool:
    """The device picks out what to copy, and the host has the last word."""
    return digest(tensor) != expected and digest_on_host(tensor, tensor.device.type) != expected
