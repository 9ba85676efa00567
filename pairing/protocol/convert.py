"""Turns events and replays into messages, and back."""

from pairing.attribution.replay import Replay
from pairing.compare.mismatch import Record
from pairing.compare.tallies import Tally
from pairing.probe.keys import Phase, Role
from pairing.protocol import pairing_pb2 as pb


def announce(event: Record) -> pb.Message:
    return pb.Message(event=event.model_dump_json(exclude_none=True))


def to_tally(tally: pb.Tally) -> Tally:
    layer = tally.layer if tally.HasField("layer") else None
    severity = tally.severity if tally.HasField("severity") else None
    return Tally(tally.rank, Phase(tally.phase), tally.kind, layer, tally.tensors, tally.elements, severity)


def to_message(replay: Replay) -> pb.Replayed:
    unrepeated = [mismatch.model_dump_json() for differences in replay.differences for mismatch in differences]
    return pb.Replayed(
        unrepeated=unrepeated, times=len(replay.differences), flaky=replay.is_flaky, checksums=replay.checksums
    )


def ordinals_on(role: Role, order: pb.Decision) -> dict[int, int]:
    return dict(order.reference if role is Role.REFERENCE else order.suspect)
