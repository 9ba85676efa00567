"""After a mismatch, finds the tensors of a rank's state that changed while nothing should have written to them."""

from collections.abc import Mapping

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
        self._initial_digests = {key: digests.add(tensor) for key, tensor in trainer.optimizer.state().items()}
        digests.launch()

    def __call__(self) -> list[Corrupted]:
        """Every rank of a side must call this together."""
        trainer, rank = self._trainer, self._trainer.mesh.all_ranks.rank
        expected, working = self._last_digests or self._initial_digests, trainer.model.weights
        found = []
        for (name, part), tensor in trainer.optimizer.state().items():
            if _has_changed(tensor, int(expected[name, part])):
                found.append(Corrupted(rank=rank, site=name, part=_PARTS[part]))
        # A master that has changed would make every rank's copy of that weight look wrong.
        masters_changed = torch.tensor(float(any(each.part == _PARTS[0] for each in found)), device=trainer.device)
        if not trainer.world.sum(masters_changed).item():
            for name, gathered in trainer.optimizer.gather_afresh(like=working):
                if _has_changed(working[name].detach(), digest(gathered)):
                    found.append(Corrupted(rank=rank, site=name, part="working weight"))
        return found


def _has_changed(tensor: Tensor, expected: int) -> bool:
    """The device picks out what to copy, and the host has the last word."""
    return digest(tensor) != expected and digest_on_host(tensor, tensor.device.type) != expected
