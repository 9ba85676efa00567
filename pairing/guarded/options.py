"""Which guards a user's job gets, and the combinations that are refused."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike
from typing import Self

from torch import nn, optim

from pairing.guarded.module_hooks import BLOCKS, QUERIES_AND_KEYS
from pairing.guards.guard import LONGEST_LOOK_BACK
from pairing.guards.stepper import GUARDS

Names = str | Sequence[str] | None
Folder = str | PathLike[str] | None


@dataclass(frozen=True)
class GuardOptions:
    guards: tuple[str, ...]
    blocks: tuple[str, ...]
    queries_and_keys: tuple[str, ...]
    snapshot_every: int
    out: Folder
    are_default_guards: bool

    @classmethod
    def of(cls, guards: Names, blocks: Names, queries_and_keys: Names, snapshot_every: int, out: Folder) -> Self:
        names = _listed(guards, ("loss-spike", "gradient-spike"))
        if unknown := [each for each in names if each not in GUARDS]:
            raise ValueError(f"{unknown[0]!r} is no guard for your own loop; use {', '.join(GUARDS)}")
        if not names:
            raise ValueError("guards is empty, so nothing would be checked; leave it out for the default ones")
        if not (isinstance(snapshot_every, int) and 0 <= snapshot_every <= LONGEST_LOOK_BACK):
            raise ValueError(f"snapshot_every is a number of steps from 0 to {LONGEST_LOOK_BACK:,}")
        modules = _listed(blocks, BLOCKS), _listed(queries_and_keys, QUERIES_AND_KEYS)
        return cls(names, *modules, snapshot_every, out, guards is None)

    def fitted_to(self, model: nn.Module, optimizer: optim.Optimizer, *, has_scaler: bool) -> Self:
        if any(type(each).__name__ == "FullyShardedDataParallel" for each in model.modules()):
            raise ValueError("the guards know FSDP2 (fully_shard), and not FSDP1; use `pairing watch` for this job")
        is_adam = isinstance(optimizer, optim.Adam | optim.AdamW)
        if self.are_default_guards and is_adam and self.snapshot_every:
            return replace(self, guards=(*self.guards, "update-monitor"))
        if "update-monitor" in self.guards and not is_adam:
            raise ValueError("update-monitor reads Adam's moments; use Adam or AdamW, or leave that guard out")
        if "update-monitor" in self.guards and not self.snapshot_every:
            raise ValueError("update-monitor needs a snapshot to undo an update; leave it out, or set snapshot_every")
        if "gradient-scaling" in self.guards and has_scaler:
            raise ValueError("gradient-scaling would overflow float16, which the GradScaler is for; leave it out")
        return self


def _listed(names: Names, default: tuple[str, ...]) -> tuple[str, ...]:
    return default if names is None else (names,) if isinstance(names, str) else tuple(dict.fromkeys(names))
