"""The result object's fields. A field with a default is left out of a result that it does not apply to.

After a change: python -m pairing.report.schema > pairing/report/result.schema.json
"""

import json
import math
import sys
from functools import cache
from typing import Annotated

from pydantic import Field, PlainSerializer

from pairing.attribution.attributions import Stage
from pairing.config.comparison import Mode
from pairing.errors import Failure
from pairing.hardware.inventory import Device
from pairing.probe.keys import Phase, Role
from pairing.record import Record
from pairing.store.diagnoses import Cause, Covered
from pairing.store.events import Scores
from pairing.store.findings import BitErrors
from pairing.store.kinds import RunKind
from pairing.verdict.judgement import EvidenceKind, Verdict
from pairing.verdict.warnings import RunWarning

# JSON has no NaN or infinity. The largest float keeps a reader's `value > limit` true.
Figure = Annotated[
    float, PlainSerializer(lambda value: value if math.isfinite(value) else sys.float_info.max, return_type=float)
]


class Counts(Record):
    tensors: int
    elements: int


class DifferenceSize(Record):
    elements: int
    size: int
    largest: Figure
    severity: Figure | None


class Location(Record):
    step: int
    rank: int | None
    phase: Phase
    site: str
    op: str | None
    source: str | None
    difference: DifferenceSize | None


class FirstDivergence(Location):
    """`rank` is null where several `ranks` first differ together. Only a diff has the fields from `ratio` on."""

    ranks: tuple[int, ...]
    micro_batch: int
    occurrence: int
    inputs_equal: bool | None
    ratio: Figure = 0
    tensor: str = ""
    pattern: str = ""
    remarks: tuple[str, ...] = ()
    operators: dict[Role, str] = {}
    sources: dict[Role, str] = {}


class LocatedCause(Location, Cause):
    pass


class CulpritNode(Record):
    """All but `role` are null where the evidence does not reach that far. `node` is its name in a sweep."""

    role: Role
    host: str | None
    node: str | None
    rank: int | None
    device: str | None
    core: int | None
    identity: Device | None


class WorkerResult(Record):
    """A loss that is not finite is null."""

    host: str | None
    losses: list[float | None]
    loss_spikes: list[int]
    final_digest: str | None
    devices_tested: list[str]
    devices_not_tested: list[str]
    environment: dict[str, str]


class ReplayResult(Record):
    step: int
    role: Role
    unrepeated: tuple[int, ...]
    times: int
    flaky: bool = Field(alias="wavered")


class BitFlips(Record):
    dtype: str
    bit: int
    field: str
    direction: str
    count: int


class WrongValues(Record):
    elements: int
    zeroed: int
    non_finite: int
    from_zero: int
    flips: list[BitFlips]
    periods: list[int]

    @classmethod
    def of(cls, errors: BitErrors) -> "WrongValues":
        flips = [
            BitFlips(dtype=dtype, bit=bit, field=part, direction=direction, count=count)
            for (dtype, bit, part, direction), count in sorted(errors.flips.items())
        ]
        return cls(**vars(errors) | {"flips": flips, "periods": sorted(errors.periods)})


class OperatorRate(Record):
    """`interval` holds the error rate with 95% confidence."""

    runs: int
    wrong: int
    interval: tuple[float, float]


class DeviceRate(OperatorRate):
    role: Role
    device: str
    core: int | None
    threads: int


class AttributionResult(Record):
    """With no `op`, a side's `runs` are those of the whole block. `stage` is null if no operator was looked for."""

    evidence: list[EvidenceKind]
    stage: Stage | None
    op: str | None
    dtype: str | None
    reference: OperatorRate
    suspect: OperatorRate
    devices: list[DeviceRate]
    values: WrongValues | None
    obstacle: str | None


class SiteResult(Record):
    """One phase and kind of site. `frequency` is null where no wrong tensor was measured."""

    phase: Phase
    kind: str
    compared: Counts
    mismatched: Counts
    frequency: float | None
    severity: Figure | None


class Coverage(Covered):
    ranks: int


class Interruption(Record):
    """Empty where it is not known what stopped the run."""

    failure: Failure | None = None
    role: Role | None = None
    rank: int | None = None
    detail: str = ""


class SharedFields(Record):
    format: int
    verdict: Verdict | None
    reason: str
    mode: Mode | None
    steps: int
    injected: bool
    compared: Counts
    mismatched: Counts
    first_divergence: FirstDivergence | None
    culprit: CulpritNode | None
    attribution: AttributionResult | None
    reproducer: str | None
    warnings: list[RunWarning]
    wire_bytes: int
    step_seconds: float | None
    waiting_share: float | None
    workers: dict[Role, WorkerResult]
    replays: list[ReplayResult]
    evidence: WrongValues | None
    sites: list[SiteResult]
    wcnts: Figure = 0
    drift: Figure = 0
    drift_by_layer: dict[str, Figure] = {}
    cause: Cause | None = None
    causes: list[LocatedCause] = []
    covered: Coverage | None = None
    output: str = ""
    interruptions: list[Interruption] = []
    scores: Scores | None = None
    rounds_covered: str = ""


@cache
def result_model() -> type[Record]:
    """With the fields that each kind of run adds."""
    added = dict.fromkeys(filter(None, (kind.view.result_fields for kind in RunKind)))
    return type("Result", (*reversed(added), SharedFields), {"__module__": __name__})


if __name__ == "__main__":
    print(json.dumps(result_model().model_json_schema(mode="serialization"), indent=2))
