"""What both ends of a session agree on, and how each message arrives once and in order over streams that may break."""

from collections import deque
from itertools import islice

from pairing.protocol import pairing_pb2 as pb

PROTOCOL = 2
SERVICE = "pairing.v1.Coordinator"
METHOD = "Session"
MAX_FRAME_BYTES = 4 << 20
CHUNK_BYTES = 1 << 20
ALL_PROBES = 2**63
HEARTBEAT_SECONDS = 1.0
TOKEN_HEADER = "pairing-token-bin"


class Mailbox:
    """One end of a session. It outlives the streams that carry it."""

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
