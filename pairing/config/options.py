"""The job's options, defined once. Flags, TOML keys, help and validation all derive from this model."""

import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from pairing.errors import UsageError
from pairing.probe.faults import parse_fault
from pairing.probe.keys import Role

DEFAULT_STEPS = 20
MAX_RANKS = 1024
_UNIT_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


class Mode(StrEnum):
    LOCKSTEP = "lockstep"
    PARAM_SYNC = "param-sync"
    DRIFT = "drift"


def parse_duration(text: str) -> float:
    """The seconds in `90`, `90s`, `15m` or `1h30m`."""
    text = text.lower().replace(" ", "")
    part = r"(\d{1,9}(?:\.\d{1,9})?)([smhd]|$)"
    seconds = sum(float(number) * _UNIT_SECONDS[unit] for number, unit in re.findall(part, text))
    if not re.fullmatch(f"(?:{part})+", text) or not seconds:
        raise UsageError(f"{text!r} is not a length of time; write it like 90s, 15m or 8h")
    return seconds


def _checked_duration(value: object) -> str:
    parse_duration(str(value))
    return str(value)


GuardName = Literal[
    "qk-recompute", "residual-gain", "gradient-scaling", "update-monitor", "loss-spike", "shadow-replica", "abft"
]
GUARD_NAMES: tuple[GuardName, ...] = get_args(GuardName)
Count = Annotated[int, Field(ge=1)]
Duration = Annotated[str, BeforeValidator(_checked_duration)]


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Job(Options):
    preset: Literal["soak", "none"] | None = None
    """soak loads every device for an hour: param-sync, bfloat16, --model auto and --dp 0. Flags override it."""
    mode: Mode = Mode.LOCKSTEP
    """lockstep overwrites every wrong tensor; param-sync only gradients and state; drift nothing."""
    model: str = "tiny"
    """tiny, small, wide-N (N layers of width 4096), auto (to fit the device), a Hugging Face name or a folder."""
    init: Literal["pretrained", "random"] | None = None
    """Where the weights come from. By default a Hugging Face model is pretrained."""
    data: Path | None = None
    """Plain text, or JSON Lines with a text field. By default a seeded, learnable corpus."""
    task: Literal["language-model", "multiple-choice"] = "language-model"
    """With multiple-choice, --data and --eval-data hold questions in CSV or JSON Lines."""
    eval_data: Path | None = None
    """The questions that both sides' final models are scored on."""
    columns: str | None = None
    """Other column names for the questions, such as question=prompt,answers=a+b+c,label=gold."""
    steps: Count | None = None
    """Optimizer steps. The built-in job takes 20 unless --duration is given."""
    duration: Duration | None = None
    """Run until this time is up, such as 90s or 8h."""
    tp: Count = 1
    """Tensor-parallel ranks on each side. The sequence is split among them too."""
    dp: Annotated[int, Field(ge=0)] = 1
    """Data-parallel ranks on each side, which share the optimizer state. 0 takes every device."""
    seq_len: Count = 128
    """Tokens in a sequence."""
    batch_size: Count = 4
    """Sequences in a micro-batch, for each data-parallel rank."""
    micro_batches: Count = 1
    """Micro-batches whose gradients add up to one step."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """The type that the model computes in. Master weights are always float32."""
    device: Literal["auto", "cpu", "cuda", "xla"] = "auto"
    """auto takes the GPUs of a host that has any, and never falls back to its CPU. A paired script is held to it."""
    threads: Count = 1
    """CPU threads for each rank."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Seeds the random weights, the order of the data and the injected faults."""
    lr: Annotated[float, Field(gt=0)] | None = None
    """Peak learning rate. By default 1e-3 from random weights and 5e-5 from pretrained ones."""
    warmup_steps: Annotated[int, Field(ge=0)] = 4
    """Steps over which the learning rate rises to its peak."""
    schedule: Literal["cosine", "linear"] = "cosine"
    """How the learning rate then decays to a tenth. It stays at its peak if only --duration is set."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.1
    """AdamW's decay, for matrices only."""
    beta1: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """AdamW's first-status decay."""
    beta2: Annotated[float, Field(ge=0, lt=1)] = 0.95
    """AdamW's second-status decay."""
    clip: Annotated[float, Field(ge=0)] = 1.0
    """The largest gradient norm; 0 turns clipping off."""
    sam_rho: Annotated[float, Field(ge=0)] = 0.0
    """Sharpness-aware minimisation: take the gradient again this far uphill, such as 0.05."""
    z_loss: Annotated[float, Field(ge=0)] = 0.0
    """Add this times the square of the logits' log-sum-exp to the loss, such as 1e-4."""
    seq_len_warmup: Annotated[int, Field(ge=0)] = 0
    """Steps over which sequences grow to --seq-len."""
    guard: tuple[GuardName, ...] = ()
    """For `pairing train`: watch for corruption, and replay on an alarm. Repeatable."""
    inject: tuple[str, ...] = ()
    """Plant a fault, such as site=layers.1.mlp,phase=forward,step=3,bit=30. Repeatable."""
    fail_fast: bool = False
    """Stop at the first mismatch, once its step has been replayed."""
    max_replays: Annotated[int, Field(ge=0)] = 4
    """The most steps that are replayed to find out which side is at fault."""
    reruns: Count = 5
    """How often each side reruns a user's command up to its first mismatch, to see whether it repeats."""
    drift_every: Count | None = None
    """Steps between distance measurements in drift mode. By default they take at most 4% of the time."""
    save_models: Path | None = None
    """Write each side's final model under this folder on the reference, as Hugging Face folders."""
    checkpoint_every: Count | None = None
    """Save each rank's state every so many steps, for --resume and --restarts."""
    checkpoint_dir: Path | None = None
    """Where each node keeps its checkpoints. No two runs may share one. By default checkpoints/ in the run folder."""
    window_mib: Count = 512
    """How many MiB of tensors each reference rank may keep for a suspect that lags behind."""

    @property
    def num_ranks(self) -> int:
        return self.tp * (self.dp + ("shadow-replica" in self.guard))

    @property
    def planned_steps(self) -> int | None:
        """The built-in job's last step, where that is known beforehand."""
        return self.steps or (None if self.duration else DEFAULT_STEPS)

    @property
    def duration_seconds(self) -> float | None:
        return parse_duration(self.duration) if self.duration else None

    def resolves_late(self, device_kind: str) -> bool:
        """Whether an update's digests are read with the next step's, so that the device is waited for once a step.

        The state that they describe lasts until the next decision, so it can still be fetched and overwritten.
        """
        return device_kind != "cpu" and self.mode is not Mode.LOCKSTEP and not self.sam_rho

    def faults_for(self, role: Role, *, paired: bool) -> list[str]:
        """The specifications that strike this side."""
        default = Role.SUSPECT if paired else Role.REFERENCE
        return [spec for spec in self.inject if (parse_fault(spec).role or default) is role]


def explain(error: ValidationError, prefix: str = "--") -> str:
    """The first of pydantic's complaints, as one line about a flag."""
    first = error.errors()[0]
    name = (
        ".".join(part for part in first["loc"][:2] if isinstance(part, str)).replace("_", "-")
        if first["loc"]
        else "options"
    )
    if first["type"] == "extra_forbidden":
        return f"{prefix}{name} is not an option"
    return f"{prefix}{name} {first['input']}: {first['msg'].removeprefix('Value error, ')}"


def as_flags(options: Options) -> list[str]:
    """The command line that gives these options. A preset has been applied, so it is not named."""
    flags = []
    for name, value in options.model_dump(mode="json", exclude_defaults=True, exclude={"preset"}).items():
        for each in value if isinstance(value, list) else [value]:
            flags += [f"--{name.replace('_', '-')}", *([] if each is True else [str(each)])]
    return flags


def updated(job: Job, **changes: object) -> Job:
    """A copy of a job with other values, which are checked as flags are."""
    try:
        return Job.model_validate(job.model_dump() | changes)
    except ValidationError as error:
        raise UsageError(explain(error)) from error
