from hypothesis import given
from hypothesis import strategies as st

from pairing.pair.protocol import pairing_pb2 as pb
from pairing.pair.protocol.wire import MAX_FRAME_BYTES, Mailbox
from pairing.probe.transfers import BLOCK_BYTES


@given(st.lists(st.sampled_from(["post", "send", "arrive", "acknowledge", "break"]), min_size=20, max_size=200))
def test_each_message_arrives_once_and_in_order_however_streams_break(moves):
    sender, receiver = Mailbox(), Mailbox()
    posted, in_flight, arrived = [], [], []
    for move in [*moves, "break", "send", "arrive", "acknowledge"]:
        if move == "post":
            posted.append(str(len(posted)).encode())
            sender.post(pb.Message(relay=posted[-1]))
        elif move == "send":
            in_flight.append(sender.next_frame())
        elif move == "arrive" and in_flight:
            arrived += [message.relay for message in receiver.open(in_flight.pop(0))]
        elif move == "acknowledge":
            sender.open(receiver.next_frame())
        elif move == "break":
            in_flight.clear()
            sender.rewind()
    sender.rewind()
    assert arrived == posted and not sender.has_unsent


def test_frames_stay_under_the_limit():
    mailbox = Mailbox()
    for _ in range(8):
        mailbox.post(pb.Message(relay=bytes(BLOCK_BYTES)))
    assert mailbox.next_frame().ByteSize() < MAX_FRAME_BYTES and mailbox.has_unsent
