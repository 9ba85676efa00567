"""What a rank has exchanged with the others."""

from collections.abc import Iterable
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor

from pairing.probe.parts import plain_parts


class Traffic:
    def __init__(self) -> None:
        self.received: WeakSet[torch.UntypedStorage] = WeakSet()
        """What other ranks have sent into."""
        self._num_transfers = 0

    def note_transfer(self, received: Iterable[Tensor]) -> None:
        """A send or a receive. NCCL's sequence numbers leave those out."""
        self._num_transfers += 1
        self.received.update(each.untyped_storage() for each in received)

    def has_received(self, tensor: Tensor) -> bool:
        return bool(self.received) and any(each.untyped_storage() in self.received for each in plain_parts(tensor))

    def count(self) -> int | None:
        """It rises with every collective, send and receive. None where a backend does not count its collectives."""
        if not (dist.is_available() and dist.is_initialized()):
            return 0
        try:
            groups: Iterable[Any] = dist.distributed_c10d._world.pg_map
            return self._num_transfers + sum(int(group._get_sequence_number_for_group()) for group in groups)
        except RuntimeError:
            return None
