"""Adds up the ranks' reports on one step."""

import math
from collections import defaultdict
from collections.abc import Iterator

from pairing.config.options import Mode
from pairing.coordinator.router import PeerId
from pairing.probe.keys import STAGE_CHECKSUM, Phase, Role
from pairing.protocol import pairing_pb2 as pb
from pairing.protocol.convert import add_checksums, to_event, to_tally
from pairing.store.events import Corrupted, Mismatch, Provenance, Replayed, StateChecked, Step

Reports = dict[PeerId, pb.Report]
_WHOLE_STAGE = 2**31


def losses_of(computed: Reports) -> dict[Role, float]:
    losses: dict[Role, float] = defaultdict(float)
    for peer_id, report in sorted(computed.items()):
        if report.HasField("loss"):
            losses[peer_id.role] += report.loss
    return dict(losses)


def check_checksums(reports: Reports) -> Iterator[Mismatch]:
    """The mismatches that a suspect failed to report, so that a pass never rests on its word alone."""
    for peer_id, report in sorted(reports.items()):
        if peer_id.role is Role.SUSPECT and not report.mismatched:
            expected = reports[PeerId(Role.REFERENCE, peer_id.rank)].rollup
            if report.rollup != expected:
                is_update = report.stage == pb.Report.UPDATE
                phase = Phase.FORWARD if not is_update else Phase.UPDATE if report.step else Phase.INIT
                report.mismatched.add(phase=phase, kind="other", tensors=1)
                yield Mismatch(
                    step=report.step,
                    ordinal=_WHOLE_STAGE + is_update,
                    rank=peer_id.rank or 0,
                    phase=phase,
                    site=STAGE_CHECKSUM,
                    reference_digest=expected,
                    suspect_digest=report.rollup,
                )


def replayed_events(step: int, replies: dict[PeerId, pb.Replayed]) -> Iterator[Replayed]:
    for role in Role:
        own = [reply for peer_id, reply in replies.items() if peer_id.role is role]
        ordinals = {rank: ordinal for reply in own for rank, ordinal in reply.unrepeated.items()}
        # The ranks that went wrong later only took the error from the first.
        first = sorted(rank for rank, ordinal in ordinals.items() if ordinal == min(ordinals.values()))
        yield Replayed(
            step=step,
            role=role,
            unrepeated=tuple(first),
            times=min(reply.times for reply in own),
            wavered=any(reply.wavered for reply in own),
            checksums=tuple(map(add_checksums, zip(*(reply.checksums for reply in own), strict=False))),
            failure=next((reply.failure for reply in own if reply.failure), ""),
        )


def provenance_events(replies: dict[PeerId, pb.Inspected]) -> Iterator[Provenance]:
    for peer_id, reply in sorted(replies.items()):
        if reply.HasField("provenance"):
            yield to_event(Provenance, reply.provenance, role=peer_id.role, rank=peer_id.rank)


def state_checked_events(step: int, replies: dict[PeerId, pb.Inspected]) -> Iterator[StateChecked]:
    for role in Role:
        own = [(peer_id.rank, reply) for peer_id, reply in sorted(replies.items()) if peer_id.role is role]
        corrupted = (to_event(Corrupted, each, rank=rank) for rank, reply in own for each in reply.corrupted)
        yield StateChecked(step=step, role=role, corrupted=tuple(corrupted))


def step_event(mode: Mode, computed: Reports, updated: Reports, measured_drift: bool, wire_bytes: int) -> Step:
    reports = [*sorted(computed.items()), *sorted(updated.items())]
    suspect = [(peer_id.rank or 0, report) for peer_id, report in reports if peer_id.role is Role.SUSPECT]
    waits = [report.waiting_seconds for peer_id, report in updated.items() if peer_id.role is Role.SUSPECT]

    noise_to_signal = None
    if mode is Mode.PARAM_SYNC and suspect and computed:
        noise = sum(report.noise_square for _, report in suspect)
        signal = sum(report.gradient_square for peer_id, report in computed.items() if peer_id.role is Role.REFERENCE)
        noise_to_signal = (math.sqrt(noise / signal) if signal else math.inf) if noise else 0.0

    squares: dict[str, float] = defaultdict(float)
    for _, report in suspect:
        for layer, square in sorted(report.drift_squares.items()):
            squares[layer] += square
    # Parameters whose digests agree are at distance zero, with no need to measure.
    agree = not any(report.mismatched for report in updated.values())
    knows_drift = mode is Mode.DRIFT and bool(suspect and updated) and (measured_drift or agree)

    return Step(
        step=reports[0][1].step,
        complete=bool(updated),
        compared=tuple(to_tally(rank, tally) for rank, report in suspect for tally in report.compared),
        mismatched=tuple(to_tally(rank, tally) for rank, report in suspect for tally in report.mismatched),
        losses=losses_of(computed),
        seconds=max((report.seconds for report in updated.values()), default=0),
        waiting_seconds=sum(waits) / len(waits) if waits else 0,
        wire_bytes=wire_bytes,
        noise_to_signal=noise_to_signal,
        drift=math.sqrt(sum(squares.values())) if knows_drift else None,
        drift_by_layer={layer: math.sqrt(square) for layer, square in squares.items()},
    )
