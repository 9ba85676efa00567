"""The built-in job's options, in groups. Flags, TOML keys, help, validation and the handshake all derive from these."""

from pathlib import Path
from typing import Annotated, Literal, get_args

from pydantic import Field

from pairing.config.comparison import Comparison, OptionGroup
from pairing.config.options import Count, flag_of

DEFAULT_STEPS = DEFAULT_ROUNDS = 20
STEPS_PER_ROUND = 2
MAX_RANKS = 1024
GuardName = Literal[
    "qk-recompute",
    "residual-gain",
    "gradient-scaling",
    "update-monitor",
    "loss-spike",
    "gradient-spike",
    "shadow-replica",
    "abft",
]
GUARD_NAMES: tuple[GuardName, ...] = get_args(GuardName)
RoundType = Literal["float32", "bfloat16", "float16", "operators"]
ROUND_TYPES: tuple[RoundType, ...] = get_args(RoundType)


class RoundOptions(OptionGroup):
    """They count towards the identity only of a job that has rounds, so that other jobs' traces still verify."""

    is_identity = False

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


class Job(NodeOptions, Comparison, RoundOptions, TrainingOptions, InputOptions):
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

    def identity(self) -> dict[str, str]:
        """By flag: the values that two sides must share to be comparable."""
        groups = (group for group in OptionGroup.__subclasses__() if not group.is_identity)
        values = self.model_dump(exclude={name for group in groups for name in group.model_fields})
        values["steps"] = self.steps_per_round if self.has_rounds else self.planned_steps
        if self.has_rounds:
            values |= {"round": self.round, "round_type": self.round_type or ROUND_TYPES}
        return {flag_of(name): str(value) for name, value in values.items()}


def as_job(options: Comparison) -> Job:
    """For code that runs only once the workload is known to be the built-in job."""
    assert isinstance(options, Job)
    return options


AnyJob = Annotated[Comparison | Job, Field(union_mode="left_to_right")]
"""A run's options as they are stored and sent: flat, and with none of the built-in job's for a script."""
