"""Turns messages into the events of the same name. Their fields are named alike."""

from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

from pairing.probe.keys import Phase
from pairing.protocol import pairing_pb2 as pb
from pairing.store.events import Record, Tally

R = TypeVar("R", bound=Record)


def to_event(kind: type[R], message: Message, **more: object) -> R:
    fields = MessageToDict(message, preserving_proto_field_name=True, always_print_fields_with_no_presence=True)
    return kind.model_validate(fields | more)


def add_checksums(checksums: Iterable[int]) -> int:
    """A side's checksum, which does not depend on how its ranks are spread over hosts."""
    return sum(checksums) % 2**64


def to_tally(rank: int, tally: pb.Tally) -> Tally:
    layer = tally.layer if tally.HasField("layer") else None
    severity = tally.severity if tally.HasField("severity") else None
    return Tally(rank, Phase(tally.phase), tally.kind, layer, tally.tensors, tally.elements, severity)


def to_arrays(sample: pb.Sample) -> dict[str, "np.ndarray[Any, Any]"]:
    return {
        "positions": np.array(sample.positions, dtype=np.int64),
        "reference": np.array(sample.reference, dtype=np.float64),
        "suspect": np.array(sample.suspect, dtype=np.float64),
        "reference_bits": np.array(sample.reference_bits, dtype=np.uint64),
        "suspect_bits": np.array(sample.suspect_bits, dtype=np.uint64),
    }
