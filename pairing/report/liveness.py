"""What a run's events cannot say: whether it is alive, and whether it is stuck.

A coordinator keeps this in the run folder, so that a reader there sees what the live page sees.
"""

import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Literal

from pydantic import TypeAdapter, ValidationError

from pairing.store.folder import RunFolder

REFRESH_SECONDS = 1
_STALE_SECONDS = 10
_MOST_BYTES = 4 << 20
_FILE = "liveness.json"


@dataclass(frozen=True)
class Liveness:
    is_alive: bool
    stalled: str = ""
    """Why it seems stuck, if it does."""
    nodes: dict[str, str] = field(default_factory=dict)
    """What each side, or each node of a sweep, is doing."""
    is_restarting: bool = False
    """Its events say that it has ended, but it is about to resume."""
    warning: str = ""
    """Trouble that does not hold up the steps."""


_AS_JSON = TypeAdapter(Liveness)


def keep_liveness(folder: RunFolder, liveness: Liveness | None) -> None:
    with suppress(OSError):  # A full disk ends the run through its events.
        if liveness:
            folder.write(_FILE, _AS_JSON.dump_json(liveness))
        else:
            (folder.path / _FILE).unlink(missing_ok=True)


def read_liveness(folder: RunFolder) -> Liveness:
    """A check has no coordinator, and so only its lock."""
    is_locked, path = folder.is_in_use(), folder.path / _FILE
    try:
        if not path.is_file() or path.stat().st_size > _MOST_BYTES:
            return Liveness(is_locked)
        kept, age = _AS_JSON.validate_json(path.read_bytes()), time.time() - path.stat().st_mtime
    except (OSError, ValidationError):
        return Liveness(is_locked)
    if age <= _STALE_SECONDS:
        return kept if is_locked or kept.is_restarting else Liveness(False)
    silent = f"The coordinator has given no sign of life for {age:.0f} s."
    return replace(kept, stalled=silent, nodes=dict.fromkeys(kept.nodes, "unknown")) if is_locked else Liveness(False)


Life = Literal["ended", "killed", "stalled", "restarting", "attributing", "running"]


@dataclass(frozen=True)
class Present:
    life: Life
    status: str
    """One word: the verdict, or else what is going on. Silence never reads as health."""
    host: str
    reason: str
    action: str = ""
    warning: str = ""
    """Trouble that `status` does not show, since a finding stands or the steps go on."""

    @property
    def is_over(self) -> bool:
        return self.life in ("ended", "killed")
