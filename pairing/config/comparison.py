"""The options of a run, whatever its workload: how long it is, how it is compared, and what follows a mismatch."""

from enum import StrEnum
from typing import Annotated, ClassVar, Literal, Self, TypeVar

from pydantic import Field, ValidationError

from pairing.config.options import Count, Duration, Options, explain, parse_duration
from pairing.errors import UsageError
from pairing.probe.faults import parse_fault
from pairing.probe.keys import Role

Allowable = Literal["replicas-differ", "unsorted-listing", "reads-earlier-run", "files-differ"]


class Mode(StrEnum):
    LOCKSTEP = "lockstep"
    PARAM_SYNC = "param-sync"
    DRIFT = "drift"
    DIFF = "diff"


EXACT_MODES = Mode.LOCKSTEP, Mode.PARAM_SYNC, Mode.DRIFT
_STEPS_OF_A_DIFF = 3


class OptionGroup(Options):
    is_identity: ClassVar[bool] = True
    """Its values decide what is computed, so the handshake compares them. A group must opt out."""


class PresetOptions(OptionGroup):
    is_identity = False

    preset: Literal["soak", "none"] | None = None
    """soak loads every device for an hour: param-sync, bfloat16, --model auto and --dp 0. Flags override it."""


class RunOptions(OptionGroup):
    """What kind of test to run, and where."""

    is_identity = False

    mode: Mode = Mode.LOCKSTEP
    """lockstep overwrites every wrong tensor; param-sync only gradients and state; drift nothing. diff is
    `pairing diff` across two machines. The soak preset chooses param-sync."""
    duration: Duration | None = None
    """Run until this time is up, such as 90s or 8h. A script that ends sooner is inconclusive."""
    max_steps: Count | None = None
    """Stop after this many steps at most. A script may end sooner."""
    device: Literal["auto", "cpu", "cuda", "xla"] = "auto"
    """auto takes the GPUs of a host that has any, and never falls back to its CPU. A paired script must use it."""
    fail_fast: bool = False
    """Stop at the first mismatch, once it has been attributed."""


class StepOptions(OptionGroup):
    """The part of the training that Pairing also sets for a script."""

    steps: Count | None = None
    """Optimizer steps, which a script must reach. The built-in job takes 20 unless --duration is given. In rounds:
    those of each, by default 2."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Seeds the random weights, the order of the data and the injected faults."""


class ComparisonOptions(OptionGroup):
    """How mismatches are planted, measured and attributed."""

    is_identity = False

    inject: tuple[str, ...] = ()
    """Plant a fault, such as site=layers.1.mlp,phase=forward,step=3,bit=30. Repeatable."""
    max_replays: Annotated[int, Field(ge=0)] = 4
    """The most steps that are replayed to find out which side is at fault. 0 skips attribution too."""
    attribution_budget: Duration = "2m"
    """How long the search for the faulty operator and its reproducer may take, apart from a script's reruns."""
    reruns: Count = 5
    """How often each side reruns a user's command up to its first mismatch, to see whether it repeats."""
    drift_every: Count | None = None
    """Steps between distance measurements in drift mode. By default a twentieth of --steps, or 4% of the time."""
    allow: tuple[Allowable, ...] = ()
    """A finding about the script that is intended, and so only a warning. Repeatable."""
    window_mib: Count = 512
    """How many MiB of tensors each reference rank may keep for a suspect that lags behind."""


class RoundCount(OptionGroup):
    is_identity = False

    rounds: Count | None = None
    """Run so many short, independent rounds, which go through the data types and the scales of values."""


class Comparison(ComparisonOptions, RoundCount, StepOptions, RunOptions, PresetOptions):
    """A script has no other options. The built-in job adds its own."""

    @property
    def step_limit(self) -> int | None:
        """The step after which a script is stopped."""
        if self.mode is Mode.DIFF and not (self.steps or self.duration):
            return earliest(_STEPS_OF_A_DIFF, self.max_steps)
        return earliest(self.steps, self.max_steps)

    @property
    def has_rounds(self) -> bool:
        return bool(self.rounds)

    @property
    def duration_seconds(self) -> float | None:
        return parse_duration(self.duration) if self.duration else None

    def run_again_up_to(self, step: int) -> Self:
        """A planted fault that strikes only a first attempt is no part of another."""
        lasting = (spec for spec in self.inject if (x := parse_fault(spec)).persistent or x.probability or x.op)
        return self.model_copy(update={"max_steps": max(step, 1), "inject": tuple(lasting)})

    def faults_for(self, role: Role, *, paired: bool) -> list[str]:
        """The specifications that strike this side."""
        default = Role.SUSPECT if paired else Role.REFERENCE
        return [spec for spec in self.inject if (parse_fault(spec).role or default) is role]


_Options = TypeVar("_Options", bound=Comparison)


def updated(options: _Options, **changes: object) -> _Options:
    """A copy with other values, which are checked as flags are."""
    try:
        return options.model_validate(options.model_dump() | changes)
    except ValidationError as error:
        raise UsageError(explain(error)) from error


def earliest(*steps: int | None) -> int | None:
    """Of some limits, of which None is no limit."""
    return min(filter(None, steps), default=None)
