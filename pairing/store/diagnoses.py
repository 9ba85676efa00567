"""Events about a user's script, in any kind of run: what was seen of it, what is wrong with it, and why."""

from typing import Literal

from pairing.compare.mismatch import Difference, Mismatch
from pairing.config.comparison import Allowable
from pairing.probe.keys import Phase, Role
from pairing.record import Event, Fact, Record


class Covered(Fact):
    """What was seen of a user's script."""

    event: Literal["covered"] = "covered"
    phases: tuple[Phase, ...]
    modules: int
    parameters: int
    notes: tuple[str, ...] = ()


class Warned(Fact):
    """Something that may be wrong with a script, though its runs agree."""

    event: Literal["warned"] = "warned"
    kind: Literal[Allowable, "shared-generator"]
    detail: str
    source: str | None = None


class Untrained(Fact):
    """A script ran to its end, and its runs may agree, but no training was tested."""

    event: Literal["untrained"] = "untrained"
    detail: str


class BackwardPasses(Event):
    """Of a script with no optimizer, which is one long step."""

    event: Literal["backward-passes"] = "backward-passes"
    role: Role
    count: int
    losses: tuple[float, ...]


class Cause(Record):
    kind: str
    detail: str
    confirmed: bool
    fix: str


class Diagnosed(Event):
    """One divergence of a script, traced to its operator and cause. The first is that of the runs as they are."""

    event: Literal["diagnosed"] = "diagnosed"
    mismatch: Mismatch
    cause: Cause
    op: str | None = None
    source: str | None = None
    """The line at fault."""
    op_source: str | None = None
    """The operator's, if that is another."""
    difference: Difference | None = None
    is_from_eager_rerun: bool = False
    """Its mismatch lies inside compiled code, where the runs themselves had no probe."""


class Flawed(Diagnosed):
    """A script is shown to be wrong in a way that both runs share. `mismatch` says only where that shows."""

    event: Literal["flawed"] = "flawed"  # type: ignore[assignment]
