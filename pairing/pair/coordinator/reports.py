"""Adds up the ranks' reports on one step."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import TypeVar

from pairing.compare.criterion import Criterion
from pairing.compare.mismatch import STAGE_CHECKSUM, WHOLE_STAGE, Mismatch, first_divergence
from pairing.compare.tallies import Tally
from pairing.config.comparison import Comparison, Mode
from pairing.pair.coordinator.router import PeerId
from pairing.pair.protocol import pairing_pb2 as pb
from pairing.pair.protocol.wire import to_tally
from pairing.probe.keys import Phase, Role
from pairing.store.events import Replayed, Step
from pairing.store.from_streams import total_loss

T = TypeVar("T")
Reports = dict[PeerId, pb.Report]


def of_side(role: Role, messages: Mapping[PeerId, T]) -> list[T]:
    """In the order of the ranks, so that sums repeat."""
    return [messages[peer_id] for peer_id in sorted(messages) if peer_id.role is role]


def losses_of(computed: Reports) -> dict[Role, float]:
    shares = {role: [each.loss if each.HasField("loss") else None for each in of_side(role, computed)] for role in Role}
    return {role: loss for role in Role if (loss := total_loss(shares[role])) is not None}


def check_checksums(reports: Reports, criterion: Criterion) -> Iterator[Mismatch]:
    """The mismatches that a suspect failed to report: its own comparison runs on the hardware in question."""
    for peer_id, report in sorted(reports.items()):
        if criterion.is_exact and peer_id.role is Role.SUSPECT and not (report.mismatched or report.unmatched):
            expected = reports[PeerId(Role.REFERENCE, peer_id.rank)].checksum
            if report.checksum != expected:
                is_update = report.stage == pb.Report.UPDATE
                phase = Phase.FORWARD if not is_update else Phase.UPDATE if report.step else Phase.INIT
                yield Mismatch(
                    step=report.step,
                    ordinal=WHOLE_STAGE + is_update,
                    rank=peer_id.rank or 0,
                    phase=phase,
                    site=STAGE_CHECKSUM,
                    reference_digest=expected,
                    suspect_digest=report.checksum,
                )


def replayed_events(step: int, replies: dict[PeerId, pb.Replayed]) -> Iterator[Replayed]:
    for role in Role:
        own = of_side(role, replies)
        first = first_divergence(Mismatch.model_validate_json(each) for reply in own for each in reply.unrepeated)
        yield Replayed(
            step=step,
            role=role,
            unrepeated=first.ranks if first else (),
            times=min(reply.times for reply in own),
            flaky=any(reply.flaky for reply in own),
            checksums=tuple(sum(parts) % 2**64 for parts in zip(*(reply.checksums for reply in own), strict=False)),
            failure=next((reply.failure for reply in own if reply.failure), ""),
        )


def step_event(
    job: Comparison, computed: Reports, updated: Reports, hidden: list[Mismatch], measured_drift: bool, wire_bytes: int
) -> Step:
    suspect = [*of_side(Role.SUSPECT, computed), *of_side(Role.SUSPECT, updated)]
    # In a diff, either side may do the counting.
    counting = [*of_side(Role.REFERENCE, computed), *of_side(Role.REFERENCE, updated), *suspect]
    waits = [report.waiting_seconds for report in of_side(Role.SUSPECT, updated)]

    noise_to_signal, mode = None, job.mode
    if mode is Mode.PARAM_SYNC and suspect and computed:
        noise = sum(report.noise_square for report in suspect)
        signal = sum(report.gradient_square for report in of_side(Role.REFERENCE, computed))
        noise_to_signal = (math.sqrt(noise / signal) if signal else math.inf) if noise else 0.0

    squares: dict[str, float] = defaultdict(float)
    for report in suspect:
        for layer, square in sorted(report.drift_squares.items()):
            squares[layer] += square
    # Parameters whose digests agree are at distance zero, with no need to measure.
    agree = not hidden and not any(report.mismatched for report in updated.values())
    knows_drift = mode is Mode.DRIFT and bool(suspect and updated) and (measured_drift or agree)

    return Step(
        step=next(iter((computed or updated).values())).step,
        complete=bool(updated),
        compared=tuple(to_tally(tally) for report in counting for tally in report.compared),
        mismatched=(
            *(to_tally(tally) for report in counting for tally in report.mismatched),
            *(Tally(each.rank, each.phase, "other", None, 1, 0) for each in hidden),
        ),
        unmatched=[(each.role, each.site, each.tensors) for report in suspect for each in report.unmatched],
        non_finite=sum(report.non_finite for report in suspect) or None,
        losses=losses_of(computed),
        seconds=max((report.seconds for report in updated.values()), default=0),
        waiting_seconds=sum(waits) / len(waits) if waits else 0,
        wire_bytes=wire_bytes,
        noise_to_signal=noise_to_signal,
        drift=math.sqrt(sum(squares.values())) if knows_drift else None,
        drift_by_layer={layer: math.sqrt(square) for layer, square in squares.items()},
        checksums={role: _checksum(role, computed, updated) for role in Role} if job.has_rounds and suspect else None,
    )


def _checksum(role: Role, *stages: Reports) -> int:
    return sum(report.checksum for reports in stages for report in of_side(role, reports)) % 2**64
