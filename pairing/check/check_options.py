"""The options of `pairing check`."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from pairing.config.comparison import Allowable
from pairing.config.options import Count, Duration, Options
from pairing.errors import UsageError


class CheckOptions(Options):
    runs: Annotated[int, Field(ge=2)] = 2
    """How often to run the command. Each run is compared with the first."""
    steps: Count | None = None
    """Stop each run after this many optimizer steps, or backward passes if it makes no optimizer. It must get there."""
    max_steps: Count | None = None
    """The same, but it may end sooner."""
    vary: tuple[str, ...] = ()
    """NAME=A,B: an environment variable that must not matter. Each run takes the next value. Repeatable."""
    compare: tuple[str, ...] = ()
    """A file that the command writes, and that must be the same in every run too. Repeatable."""
    allow: tuple[Allowable, ...] = ()
    """A finding that is intended, and so only a warning. Repeatable."""
    strict: bool = False
    """A warning about the script gives `diverged`."""
    deterministic: bool = False
    """Turn on torch's deterministic algorithms in the command."""
    no_diagnose: bool = False
    """Skip the reruns that find the operator, the line and the cause."""
    diagnose_budget: Duration = "5m"
    """The most time to spend on those reruns."""

    @property
    def num_runs(self) -> int:
        """Enough for every varied value to have its turn."""
        return max([self.runs, *map(len, parse_vary(self.vary).values())])


def parse_vary(items: Sequence[str]) -> dict[str, list[str]]:
    varied = {}
    for item in items:
        name, _, values = item.partition("=")
        varied[name.strip()] = [value.strip() for value in values.split(",")]
        if not name.strip().isidentifier() or len(set(varied[name.strip()])) < 2:
            raise UsageError(f"--vary {item}: write NAME=A,B, with two or more different values")
    return varied
