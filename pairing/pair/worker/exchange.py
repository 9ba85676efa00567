"""What two paired ranks say to each other: digests one way, and a tensor's blocks only where they differ."""

from queue import SimpleQueue

from pairing.attribution.requests import Parcel
from pairing.pair.protocol.pairing_pb2 import PeerMessage
from pairing.pair.protocol.wire import Assembler, in_parts
from pairing.pair.worker.publisher import Defer, Publisher, Send
from pairing.pair.worker.subscriber import Subscriber


class Exchange:
    """Both directions. The reference publishes probes; the suspect its final weights, or in a diff its probes."""

    def __init__(self, send: Send, window_bytes: int, rank: int, on_main_thread: Defer) -> None:
        self.publisher = Publisher(send, window_bytes, on_main_thread)
        self.subscriber = Subscriber(send, window_bytes, rank)
        self._send, self._assembler, self._parcels = send, Assembler(), SimpleQueue[Parcel]()

    def swap(self, ours: Parcel) -> Parcel:
        """For the one that the other side gives."""
        for message in in_parts(ours):
            self._send(PeerMessage(part=message.part))
        return self.subscriber.wait_for(self._parcels)

    def deliver(self, message: PeerMessage) -> None:
        match message.WhichOneof("body"):
            case "digests":
                self.subscriber.batches.put(message.digests)
            case "block":
                self.subscriber.blocks.put(message.block)
            case "release":
                self.publisher.on_release(message.release)
            case "fetch":
                self.publisher.on_fetch(message.fetch)
            case "part":
                if parcel := self._assembler.add(message.part):
                    self._parcels.put(parcel)
