"""Which type and scale each round has, and what a number of rounds has covered."""

from collections import Counter
from typing import NamedTuple

from pairing.config.job import ROUND_TYPES, Job, RoundType

SCALES = (1.0, 4.0, 1 / 4, 1024.0, 1 / 1024)
"""One for each pass through the types."""
MATMUL_TYPES = ("float64", "tf32", "int8", "float8")
OPERATOR_SITES = (*(f"matmul.{name}" for name in MATMUL_TYPES), "memory")
OPERATORS = "operators in rounds"
"""The entry of a rank's identity that lists the `MATMUL_TYPES` that its device has."""


class Round(NamedTuple):
    number: int
    """It seeds the weights and the data, so a round is the same whatever ran before it."""
    type: RoundType
    scale: float


def round_at(job: Job, place: int) -> Round:
    """The job's first round is at place 1. Those that `--round` lists are run in turn, again and again."""
    number, types = job.round[(place - 1) % len(job.round)] if job.round else place, job.round_type or ROUND_TYPES
    num_passes, index = divmod(number - 1, len(types))
    return Round(number, types[index], SCALES[num_passes % len(SCALES)])


def place_of(job: Job, step: int) -> tuple[int, int]:
    """The place of a step's round, and the step's own place in that round. All count from 1."""
    earlier_rounds, earlier_steps = divmod(step - 1, job.steps_per_round)
    return earlier_rounds + 1, earlier_steps + 1


def types_in(job: Job, num_rounds: int) -> Counter[RoundType]:
    """How many of the first rounds have each type."""
    period = len(job.round or job.round_type or ROUND_TYPES)
    counts: Counter[RoundType] = Counter()
    for place in range(1, min(period, num_rounds) + 1):
        counts[round_at(job, place).type] += len(range(place, num_rounds + 1, period))
    return counts


def describe_coverage(job: Job, num_rounds: int, matmul_types: str) -> str:
    counts = types_in(job, num_rounds)
    trained = [each for each in counts if each != "operators"]
    parts = [f"training in {', '.join(trained)}"] if trained else []
    parts += [f"matmuls in {matmul_types}; a pass over device memory"] if "operators" in counts else []
    missing = [each for each in ROUND_TYPES if each not in counts]
    return ("; ".join(parts) or "no whole round") + (f" (not covered: {', '.join(missing)})" if missing else "")
