"""The job's options, in groups. Flags, TOML keys, help, validation and the handshake all derive from these."""

from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, ClassVar, Literal, get_args

from pydantic import Field, ValidationError

from pairing.config.options import Count, Duration, Options, explain, flag_of, parse_duration
from pairing.errors import UsageError
from pairing.probe.faults import parse_fault
from pairing.probe.keys import Role

DEFAULT_STEPS = DEFAULT_ROUNDS = 20
STEPS_PER_ROUND = 2
MAX_RANKS = 1024
GuardName = Literal[
    "qk-recompute", "residual-gain", "gradient-scaling", "update-monitor", "loss-spike", "shadow-replica", "abft"
]
GUARD_NAMES: tuple[GuardName, ...] = get_args(GuardName)
Allowable = Literal["replicas-differ", "unsorted-listing", "reads-earlier-run", "files-differ"]
RoundType = Literal["float32", "bfloat16", "float16", "operators"]
ROUND_TYPES: tuple[RoundType, ...] = get_args(RoundType)


class Mode(StrEnum):
    LOCKSTEP = "lockstep"
    PARAM_SYNC = "param-sync"
    DRIFT = "drift"


class OptionGroup(Options):
    is_identity: ClassVar[bool] = True
    """Its values decide what is computed, so the handshake compares them. A group must opt out."""
    applies_to_scripts: ClassVar[bool] = False
    """Otherwise it is for the built-in job, and a user's command sets its own."""


class PresetOptions(OptionGroup):
    is_identity, applies_to_scripts = False, True

    preset: Literal["soak", "none"] | None = None
    """soak loads every device for an hour: param-sync, bfloat16, --model auto and --dp 0. Flags override it."""


class RunOptions(OptionGroup):
    """What kind of test to run, and where."""

    is_identity, applies_to_scripts = False, True

    mode: Mode = Mode.LOCKSTEP
    """lockstep overwrites every wrong tensor; param-sync only gradients and state; drift nothing."""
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

    applies_to_scripts = True

    steps: Count | None = None
    """Optimizer steps, which a script must reach. The built-in job takes 20 unless --duration is given. In rounds:
    those of each, by default 2."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Seeds the random weights, the order of the data and the injected faults."""


class RoundOptions(OptionGroup):
    """They count towards the identity only of a job that has rounds, so that other jobs' traces still verify."""

    is_identity = False

    rounds: Count | None = None
    """Run so many short, independent rounds, which go through the data types and the scales of values."""
    round: tuple[Count, ...] = ()
    """Run only the round with this number, such as one that a sweep found wrong. Repeatable."""
    round_type: tuple[RoundType, ...] = ()
    """What the rounds go through. By default all of these, or the --dtype that is given. Repeatable."""


class InputOptions(OptionGroup):
    """Paths may differ by node, so the handshake compares the files' contents instead."""

    is_identity = False

    model: str = "tiny"
    """tiny, small, wide-N (N layers of width 4096), auto (to fit the device), a Hugging Face name or a folder."""
    init: Literal["pretrained", "random"] | None = None
    """Where the weights come from. By default a Hugging Face model is pretrained."""
    data: Path | None = None
    """Plain text, or JSON Lines with a text field. By default a seeded, learnable corpus."""
    eval_data: Path | None = None
    """The questions that both sides' final models are scored on."""
    columns: str | None = None
    """Other column names for the questions, such as question=prompt,answers=a+b+c,label=gold."""


class TrainingOptions(OptionGroup):
    """The layout, the batches and the optimizer."""

    tp: Count = 1
    """Tensor-parallel ranks on each side. The sequence is split among them too."""
    dp: Annotated[int, Field(ge=0)] = 1
    """Data-parallel ranks on each side, which share the optimizer state. 0 takes every device."""
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    """The type that the model computes in. Master weights are always float32. float16 has a fixed loss scale."""
    seq_len: Count = 128
    """Tokens in a sequence."""
    batch_size: Count = 4
    """Sequences in a micro-batch, for each data-parallel rank."""
    micro_batches: Count = 1
    """Micro-batches whose gradients add up to one step."""
    task: Literal["language-model", "multiple-choice"] = "language-model"
    """With multiple-choice, --data and --eval-data hold questions in CSV or JSON Lines."""
    lr: Annotated[float, Field(gt=0)] | None = None
    """Peak learning rate. By default 1e-3 from random weights and 5e-5 from pretrained ones."""
    warmup_steps: Annotated[int, Field(ge=0)] = 4
    """Steps over which the learning rate rises to its peak."""
    schedule: Literal["cosine", "linear"] = "cosine"
    """How the learning rate then decays to a tenth. It stays at its peak if only --duration is set."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.1
    """AdamW's decay, for matrices only."""
    beta1: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """AdamW's first-moment decay."""
    beta2: Annotated[float, Field(ge=0, lt=1)] = 0.95
    """AdamW's second-moment decay."""
    clip: Annotated[float, Field(ge=0)] = 1.0
    """The largest gradient norm; 0 turns clipping off."""
    sam_rho: Annotated[float, Field(ge=0)] = 0.0
    """Sharpness-aware minimisation: take the gradient again this far uphill, such as 0.05."""
    z_loss: Annotated[float, Field(ge=0)] = 0.0
    """Add this times the square of the logits' log-sum-exp to the loss, such as 1e-4."""
    seq_len_warmup: Annotated[int, Field(ge=0)] = 0
    """Steps over which sequences grow to --seq-len."""


class ComparisonOptions(OptionGroup):
    """How mismatches are planted, measured and attributed."""

    is_identity, applies_to_scripts = False, True

    inject: tuple[str, ...] = ()
    """Plant a fault, such as site=layers.1.mlp,phase=forward,step=3,bit=30. Repeatable."""
    max_replays: Annotated[int, Field(ge=0)] = 4
    """The most steps that are replayed to find out which side is at fault. 0 skips attribution too."""
    attribution_budget: Duration = "2m"
    """How long the search for the faulty operator and its reproducer may take, apart from a script's reruns."""
    reruns: Count = 5
    """How often each side reruns a user's command up to its first mismatch, to see whether it repeats."""
    drift_every: Count | None = None
    """Steps between distance measurements in drift mode. By default they take at most 4% of the time."""
    allow: tuple[Allowable, ...] = ()
    """A finding about the script that is intended, and so only a warning. Repeatable."""
    window_mib: Count = 512
    """How many MiB of tensors each reference rank may keep for a suspect that lags behind."""


class NodeOptions(OptionGroup):
    """What each node does besides: threads, guards and saved files."""

    is_identity = False

    threads: Count = 1
    """CPU threads for each rank."""
    guard: tuple[GuardName, ...] = ()
    """For `pairing train`: watch for corruption, and replay on an alarm. Repeatable."""
    save_models: Path | None = None
    """Write each side's final model under this folder on the reference, as Hugging Face folders."""
    checkpoint_every: Count | None = None
    """Save each rank's state every so many steps, for --resume and --restarts."""
    checkpoint_dir: Path | None = None
    """Where each node keeps its checkpoints. No two runs may share one. By default checkpoints/ in the run folder."""


class Job(
    NodeOptions, ComparisonOptions, RoundOptions, StepOptions, TrainingOptions, InputOptions, RunOptions, PresetOptions
):
    @property
    def num_ranks(self) -> int:
        return self.tp * (self.dp + ("shadow-replica" in self.guard))

    @property
    def planned_steps(self) -> int | None:
        """The built-in job's last step, where that is known beforehand."""
        if self.has_rounds:
            return self.planned_rounds and self.planned_rounds * self.steps_per_round
        return self.steps or (None if self.duration else DEFAULT_STEPS)

    @property
    def step_limit(self) -> int | None:
        """The step after which a script is stopped."""
        return earliest(self.steps, self.max_steps)

    @property
    def has_rounds(self) -> bool:
        return bool(self.rounds or self.round or self.round_type)

    @property
    def planned_rounds(self) -> int | None:
        return self.rounds or (None if self.duration else len(self.round) or DEFAULT_ROUNDS)

    @property
    def steps_per_round(self) -> int:
        return self.steps or STEPS_PER_ROUND

    @property
    def dtypes(self) -> list[str]:
        """Those that the model computes in."""
        in_rounds = [each for each in self.round_type or ROUND_TYPES if each != "operators"]
        return list(in_rounds) if self.has_rounds else [self.dtype]

    @property
    def duration_seconds(self) -> float | None:
        return parse_duration(self.duration) if self.duration else None

    def faults_for(self, role: Role, *, paired: bool) -> list[str]:
        """The specifications that strike this side."""
        default = Role.SUSPECT if paired else Role.REFERENCE
        return [spec for spec in self.inject if (parse_fault(spec).role or default) is role]

    def identity(self) -> dict[str, str]:
        """By flag: the values that two sides must share to be comparable."""
        values = self.model_dump(exclude=_options_of(lambda group: not group.is_identity))
        values["steps"] = self.steps_per_round if self.has_rounds else self.planned_steps
        if self.has_rounds:
            values |= {"round": self.round, "round_type": self.round_type or ROUND_TYPES}
        return {flag_of(name): str(value) for name, value in values.items()}

    def built_in_options(self) -> list[str]:
        """Those that were changed, and that a script would ignore."""
        return sorted(
            self.model_dump(exclude_defaults=True, exclude=_options_of(lambda group: group.applies_to_scripts))
        )


def earliest(*steps: int | None) -> int | None:
    """Of some limits, of which None is no limit."""
    return min(filter(None, steps), default=None)


def _options_of(is_wanted: Callable[[type[OptionGroup]], bool]) -> set[str]:
    return {name for group in OptionGroup.__subclasses__() if is_wanted(group) for name in group.model_fields}


def updated(job: Job, **changes: object) -> Job:
    """A copy of a job with other values, which are checked as flags are."""
    try:
        return Job.model_validate(job.model_dump() | changes)
    except ValidationError as error:
        raise UsageError(explain(error)) from error
