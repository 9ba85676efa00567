"""Turns messages into the events of the same name, and back. Their fields are named alike."""

from typing import Any, TypeVar

import numpy as np
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

from pairing.attribution.replay import Replay
from pairing.compare.mismatch import Record
from pairing.compare.tallies import Tally
from pairing.probe.keys import Phase, Role
from pairing.protocol import pairing_pb2 as pb

R = TypeVar("R", bound=Record)


def to_event(kind: type[R], message: Message, **more: object) -> R:
    fields = MessageToDict(message, preserving_proto_field_name=True, always_print_fields_with_no_presence=True)
    return kind.model_validate(fields | more)


def to_fields(event: Record) -> dict[str, Any]:
    return event.model_dump(exclude={"event"}, by_alias=False)


def to_tally(tally: pb.Tally) -> Tally:
    layer = tally.layer if tally.HasField("layer") else None
    severity = tally.severity if tally.HasField("severity") else None
    return Tally(tally.rank, Phase(tally.phase), tally.kind, layer, tally.tensors, tally.elements, severity)


def to_message(replay: Replay) -> pb.Replayed:
    unrepeated = [to_fields(mismatch) for differences in replay.differences for mismatch in differences]
    return pb.Replayed(
        unrepeated=unrepeated, times=len(replay.differences), flaky=replay.is_flaky, checksums=replay.checksums
    )


def ordinals_on(role: Role, order: pb.Decision) -> dict[int, int]:
    return dict(order.reference_ordinals if role is Role.REFERENCE else order.suspect_ordinals)


def to_arrays(sample: pb.Sample) -> dict[str, "np.ndarray[Any, Any]"]:
    return {
        "positions": np.array(sample.positions, dtype=np.int64),
        "reference": np.array(sample.reference, dtype=np.float64),
        "suspect": np.array(sample.suspect, dtype=np.float64),
        "reference_bits": np.array(sample.reference_bits, dtype=np.uint64),
        "suspect_bits": np.array(sample.suspect_bits, dtype=np.uint64),
    }
