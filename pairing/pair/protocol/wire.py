"""What both ends of a session agree on: its limits, what messages carry, and how each arrives once and in order."""

from collections import deque
from collections.abc import Iterator
from itertools import islice

from pairing.attribution.requests import Parcel
from pairing.compare.replay import Replay
from pairing.compare.tallies import Tallies, Tally
from pairing.operators.blocks import MAX_KEPT_BYTES
from pairing.pair.protocol import pairing_pb2 as pb
from pairing.probe.keys import Phase, Role
from pairing.record import Record

PROTOCOL = 4
SERVICE = "pairing.v1.Coordinator"
METHOD = "Session"
MAX_FRAME_BYTES = 4 << 20
_PART_BYTES = 512 << 10
MAX_PARCEL_BYTES = MAX_KEPT_BYTES + (256 << 20)
ALL_PROBES = 2**63
HEARTBEAT_SECONDS = 1.0
TOKEN_HEADER = "pairing-token-bin"


class Mailbox:
    """One end of a session. It outlives the streams that carry it, which may break. It does no I/O."""

    def __init__(self) -> None:
        self._unacknowledged: deque[bytes] = deque()
        self._acknowledged = 0
        self._sent = 0
        self._received = 0

    @property
    def has_unsent(self) -> bool:
        return self._sent < self._acknowledged + len(self._unacknowledged)

    def post(self, message: pb.Message) -> None:
        self._unacknowledged.append(message.SerializeToString())

    def rewind(self) -> None:
        """On a new stream, whatever is not acknowledged goes again."""
        self._sent = self._acknowledged

    def next_frame(self) -> pb.Frame:
        frame = pb.Frame(first=self._sent, received=self._received)
        size = 0
        for message in islice(self._unacknowledged, self._sent - self._acknowledged, None):
            size += len(message)
            if frame.messages and size > MAX_FRAME_BYTES // 2:
                break
            frame.messages.append(message)
        self._sent += len(frame.messages)
        return frame

    def open(self, frame: pb.Frame) -> list[pb.Message]:
        """The messages in a frame that have not been seen before."""
        if frame.first > self._received or frame.received > self._acknowledged + len(self._unacknowledged):
            raise ValueError("its message numbers do not follow on")
        fresh = [pb.Message.FromString(raw) for raw in frame.messages[self._received - frame.first :]]
        self._received += len(fresh)
        while self._acknowledged < frame.received:
            self._unacknowledged.popleft()
            self._acknowledged += 1
        self._sent = max(self._sent, self._acknowledged)
        return fresh


def in_parts(parcel: Parcel, rank: int = 0, place: int | None = None) -> Iterator[pb.Message]:
    text, tensors = parcel.pack()
    length = max(len(text), len(tensors))
    for start in range(0, length, _PART_BYTES):
        stop = start + _PART_BYTES
        part = pb.Part(
            text=text[start:stop], tensors=tensors[start:stop], is_last=stop >= length, rank=rank, place=place
        )
        yield pb.Message(part=part)


class Assembler:
    """Puts together what `in_parts` took apart."""

    def __init__(self) -> None:
        self._text, self._tensors = bytearray(), bytearray()

    def add(self, part: pb.Part) -> Parcel | None:
        self._text += part.text
        self._tensors += part.tensors
        if len(self._text) + len(self._tensors) > MAX_PARCEL_BYTES:
            raise ValueError(f"it is over the limit of {MAX_PARCEL_BYTES >> 20:,} MiB")
        if not part.is_last:
            return None
        text, tensors, self._text, self._tensors = bytes(self._text), bytes(self._tensors), bytearray(), bytearray()
        return Parcel.unpack(text, tensors)


def announce(event: Record) -> pb.Message:
    return pb.Message(event=event.model_dump_json(exclude_none=True))


def add_tallies(report: pb.Report, tallies: Tallies) -> None:
    report.compared.extend(pb.Tally(**each._asdict()) for each in tallies.compared)
    report.mismatched.extend(pb.Tally(**each._asdict()) for each in tallies.mismatched)
    report.unmatched.extend(pb.Unmatched(**each._asdict()) for each in tallies.unmatched.values())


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
