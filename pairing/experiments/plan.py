"""What a campaign tries: its options, and the seeded faults that follow from them."""

import random
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from pydantic import Field, ValidationError

from pairing.config.job import GUARD_NAMES, GuardName, Job
from pairing.config.options import Count, Options, explain
from pairing.config.presets import read_toml
from pairing.errors import UsageError

UNGUARDED, SAM, LOCKSTEP = "unguarded", "sam", "lockstep"
SAM_RHO = 0.05


class Trial(NamedTuple):
    number: int
    step: int
    rank: int
    phase: str
    site: str
    bit: str
    elements: int
    spec: str


class Campaign(Options):
    job: Job = Job(seq_len=32)
    seed: Annotated[int, Field(ge=0)] = 0
    faults: Count = 300
    clean_steps: Count = 2000
    fault_steps: Annotated[tuple[Count, ...], Field(min_length=1)] = (30, 60)
    horizon: Count = 4
    """Steps that a trial runs for, from that of its fault."""
    guards: tuple[GuardName, ...] = GUARD_NAMES
    sites: Annotated[tuple[str, ...], Field(min_length=1)] = (
        *(f"forward layers.N{part}" for part in (".attention.query", ".attention.key", ".attention.value", ".mlp.up")),
        *(f"{phase} layers.N{part}" for phase in ("forward", "backward") for part in (".attention", ".mlp")),
        "gradient layers.N.mlp.down.weight",
    )
    bits: Annotated[tuple[int | Literal["any 4"], ...], Field(min_length=1)] = (0, 12, 22, 26, 30, 31, "any 4")
    elements: Annotated[tuple[Count, ...], Field(min_length=1)] = (1, 10, 1000)

    @property
    def arms(self) -> tuple[str, ...]:
        """Each runs every fault. Lock-step watches the unguarded arm, which gives the truth."""
        return UNGUARDED, SAM, *self.guards

    @property
    def num_rows(self) -> int:
        """Each arm has one for each fault and one for its overhead. The clean steps have one more."""
        return len(self.arms) * (self.faults + 1) + 1

    def trials(self, num_layers: int) -> list[Trial]:
        rng, trials = random.Random(self.seed), []
        for number in range(self.faults):
            phase, _, site = rng.choice(self.sites).strip().partition(" ")
            step, rank = rng.choice(self.fault_steps), rng.randrange(self.job.num_ranks)
            bit, elements = rng.choice(self.bits), rng.choice(self.elements)
            place = f"site={site.replace('N', str(rng.randrange(num_layers)))},phase={phase},step={step},rank={rank}"
            spec = f"{place},{'bits=4' if bit == 'any 4' else f'bit={bit}'},elements={elements},seed={number}"
            trials.append(Trial(number, step, rank, phase, site, str(bit), elements, spec))
        return trials


PRESETS = {
    "standard": Campaign(),
    "quick": Campaign(job=Job(seq_len=8, batch_size=2), faults=6, clean_steps=30, fault_steps=(20,), horizon=2),
}


def read_campaign(source: str) -> Campaign:
    if source in PRESETS:
        return PRESETS[source]
    if not Path(source).exists():
        raise UsageError(f"{source} is no file, and no preset; those are {' and '.join(PRESETS)}")
    values = read_toml(Path(source), source, sections=("job",))
    try:
        campaign = Campaign.model_validate(values)
    except ValidationError as error:
        raise UsageError(explain(error, prefix=f"{source}: ")) from error
    if campaign.job.has_rounds:
        raise UsageError(f"{source}: a campaign's job is one training run, and has no rounds")
    return campaign
