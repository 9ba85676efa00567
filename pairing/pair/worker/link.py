"""A process's session with the coordinator. Background threads keep it up, so sending never blocks."""

import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from pairing.config.job import AnyJob
from pairing.config.network import Rendezvous, Security
from pairing.errors import USAGE_EXIT_CODE
from pairing.pair.protocol import pairing_pb2 as pb
from pairing.pair.protocol.wire import HEARTBEAT_SECONDS, MAX_FRAME_BYTES, METHOD, SERVICE, TOKEN_HEADER, Mailbox
from pairing.probe.keys import Role, WorkloadKind
from pairing.record import Record
from pairing.verdict.judgement import EXIT_CODES, Verdict

_CHANNEL_OPTIONS = (
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", MAX_FRAME_BYTES),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
)
_REFUSALS = (
    grpc.StatusCode.UNAUTHENTICATED,
    grpc.StatusCode.ALREADY_EXISTS,
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.UNIMPLEMENTED,
)


@dataclass(frozen=True)
class Endpoint:
    """Where the coordinator is. It names the token's file or none, and never holds the token."""

    address: str
    security: Security = field(default_factory=Security)
    pairing: int = 0
    """Which of a sweep's pairings to join."""

    def channel(self) -> grpc.Channel:
        if any(files := self.security.pem_files()):
            return grpc.secure_channel(self.address, grpc.ssl_channel_credentials(*files), _CHANNEL_OPTIONS)
        return grpc.insecure_channel(self.address, _CHANNEL_OPTIONS)


@dataclass(frozen=True)
class Timeouts:
    """Seconds to go without a word from the coordinator: on an open stream, and with none."""

    silent: float
    broken: float


Deliver = Callable[[pb.Message], None]


class Link:
    def __init__(self, endpoint: Endpoint, hello: pb.Hello, timeouts: Timeouts, deliver: Deliver) -> None:
        """`deliver` runs on the link's thread. The last message is always an End, even from a lost link."""
        self.timeouts = timeouts
        self.is_lost = False
        """It has ended with no last word from the coordinator."""
        self.has_connected = False
        self.progress = 0
        self.position: object = ""
        self._endpoint, self._hello, self._deliver = endpoint, hello, deliver
        self._hello.pairing = endpoint.pairing
        self._mailbox = Mailbox()
        self._changed = threading.Condition()
        self._stream: object = None
        self._broken_since: float | None = time.monotonic()
        self._heard = time.monotonic()
        self._trouble = "no answer"
        self._closed = False

    @property
    def seconds_silent(self) -> float:
        return time.monotonic() - self._heard

    def start(self) -> None:
        for work in (self._keep_connected, self._watch):
            threading.Thread(target=work, daemon=True).start()

    def send(self, message: pb.Message) -> None:
        with self._changed:
            self._mailbox.post(message)
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _keep_connected(self) -> None:
        token = self._endpoint.security.token().encode()
        with self._endpoint.channel() as channel:
            session = channel.stream_stream(f"/{SERVICE}/{METHOD}", pb.Frame.SerializeToString, pb.Frame.FromString)
            while not self._closed:
                with self._changed:
                    self._stream = stream = object()
                    self._mailbox.rewind()
                try:
                    for frame in session(self._frames(stream), metadata=((TOKEN_HEADER, token),)):
                        self._receive(frame)
                except grpc.RpcError as error:
                    self._trouble = str(error.details())
                    if error.code() is grpc.StatusCode.ABORTED:
                        self._give_up(self._trouble, restart=True)
                    elif error.code() in _REFUSALS:
                        refusal = f"the coordinator refused this worker: {self._trouble}"
                        self._end(pb.End(exit_code=USAGE_EXIT_CODE, headline=refusal))
                except Exception as error:  # Without this thread, the process would wait in silence.
                    traceback.print_exc()
                    self._give_up(f"INCONCLUSIVE: a message from the coordinator could not be handled ({error!r})")
                self._broken_since = self._broken_since or time.monotonic()
                time.sleep(0.1)

    def _frames(self, stream: object) -> Iterator[pb.Frame]:
        def is_over() -> bool:
            return self._closed or self._stream is not stream

        yield pb.Frame(hello=self._hello)
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._mailbox.has_unsent or is_over(), HEARTBEAT_SECONDS)
                if is_over():
                    return
                frame = self._mailbox.next_frame()
            frame.progress, frame.position = self.progress, str(self.position)
            yield frame

    def _receive(self, frame: pb.Frame) -> None:
        self._heard, self._broken_since, self.has_connected = time.monotonic(), None, True
        with self._changed:
            messages = self._mailbox.open(frame)
        self._hello.is_redial |= bool(messages)
        for message in messages:
            if message.HasField("end"):
                self._end(message.end)
            elif not self._closed:
                self._deliver(message)

    def _watch(self) -> None:
        while not self._closed:
            before = time.monotonic()
            time.sleep(HEARTBEAT_SECONDS / 4)
            if (now := time.monotonic()) - before > HEARTBEAT_SECONDS:  # This process was frozen, and could not listen.
                self._heard, self._broken_since = now, self._broken_since and now
            since = self._broken_since
            if now - since > self.timeouts.broken if since else now - self._heard > self.timeouts.silent:
                self.is_lost = not self._closed
                why = self._trouble if since else "it has gone silent"
                self._give_up(f"INCONCLUSIVE: cannot reach the coordinator at {self._endpoint.address} ({why})")

    def _give_up(self, headline: str, restart: bool = False) -> None:
        self._end(pb.End(exit_code=EXIT_CODES[Verdict.INCONCLUSIVE], headline=headline, restart=restart))

    def _end(self, end: pb.End) -> None:
        if not self._closed:
            self.close()
            self._deliver(pb.Message(end=end))


PLAN_FILE = "plan.json"
EXIT_FILE = "exit"


class Plan(Record):
    """What a worker tells the processes that it starts."""

    job: AnyJob
    role: Role
    paired: bool
    workload: WorkloadKind
    worker: str
    endpoint: Endpoint
    timeouts: Timeouts
    rendezvous: Rendezvous = Rendezvous()
    node: int = 0
    checkpoints: Path = Path()
    resume_step: int = 0
    resume_digests: tuple[int, ...] = ()
    command_label: str = ""
    """What stands for a script's command in the handshake."""
    is_part_of_a_host: bool = False
    """In a sweep of one host, whose cores or GPUs may all share a fault."""
    record: Path | None = None
    """A folder for each rank of the built-in job to write its stream to."""

    def connect(self, hello: pb.Hello, deliver: Deliver) -> Link:
        return Link(self.endpoint, hello, self.timeouts, deliver)
