import random
import threading
import time

import pytest
import torch

from pairing.pair.worker.exchange import Exchange
from pairing.pair.worker.subscriber import DamagedTensor
from pairing.probe.digest import digest
from pairing.probe.keys import CallKind, Context, Phase, Probe, ProbeKey
from pairing.probe.transfers import Kept, split_in_blocks


def probe_of(tensor, ordinal=0, site="x"):
    return Probe(ProbeKey(1, 0, Phase.FORWARD, site, 0, 0), ordinal, tensor.numel(), 1, digest(tensor))


def fetched(subscriber, published, ours):
    """`ours`, with the blocks that differ taken from the publisher."""
    blocks = split_in_blocks(mended := ours.contiguous().clone())
    for number, theirs, _ in subscriber.fetch(published, blocks):
        blocks[number].copy_(theirs)
    return mended


def connected(window_bytes, on_block=lambda data: data):
    def to_suspect(message):
        if message.block.data:
            message.block.data = on_block(message.block.data)
        suspect.deliver(message)

    reference = Exchange(to_suspect, window_bytes, 0, on_main_thread=None)
    suspect = Exchange(reference.deliver, window_bytes, 0, on_main_thread=None)
    publish = reference.publisher.publish
    reference.publisher.publish = lambda *given, **more: (publish(*given, **more), reference.publisher.send_soon())
    return reference.publisher, suspect.subscriber


def test_a_slow_suspect_holds_the_reference_to_its_window():
    publisher, subscriber = connected(window_bytes=4000)
    tensors = [torch.full((5000 if n == 30 else 100,), float(n)) for n in range(60)]
    thread = threading.Thread(
        target=lambda: [publisher.publish(probe_of(each, n), Kept(each)) for n, each in enumerate(tensors)]
    )
    thread.start()
    held = []
    for tensor in tensors:
        published = subscriber.next(1)
        time.sleep(0.002)
        held.append(publisher.held_bytes)
        assert fetched(subscriber, published, tensor + 1).equal(tensor)
        subscriber.release(published.ordinal)
    thread.join()
    assert 4000 <= max(held[:15]) <= 4400 and max(held) <= 4000 + 20_000


@pytest.mark.parametrize("damage", [lambda data: b"\xff" + data[1:], lambda data: data[:-1]])
def test_only_the_blocks_that_differ_are_sent_and_a_damaged_one_is_sent_again(damage):
    sizes = []

    def on_block(data):
        sizes.append(len(data))
        return damage(data) if len(sizes) == 2 else data

    publisher, subscriber = connected(1 << 20, on_block)
    tensor = torch.arange(6_000_000.0).view(1000, -1).t()
    (ours := tensor.clone())[[0, 1, 3000, 5000]] += 1
    publisher.publish(probe_of(tensor), Kept(tensor))
    assert fetched(subscriber, subscriber.next(1), ours).equal(tensor)
    assert sizes == [1 << 20] * (3 + 1)


def test_a_tensor_that_never_fits_its_digest_is_never_used_and_spoils_no_later_fetch():
    publisher, subscriber = connected(1 << 30)
    publisher.publish(probe_of(torch.ones(1 << 20)), Kept(torch.zeros(1 << 20)))
    publisher.publish(probe_of(torch.ones(4), 1), Kept(torch.ones(4)))
    with pytest.raises(DamagedTensor):
        fetched(subscriber, subscriber.next(1), torch.ones(1 << 20))
    assert fetched(subscriber, subscriber.next(1), torch.zeros(4)).tolist() == [1] * 4


def test_a_device_that_raises_during_a_fetch_is_reported_to_the_peer():
    class Unreadable(Kept):
        def reading(self):
            raise RuntimeError("out of memory")

    publisher, subscriber = connected(1 << 20)
    publisher.publish(probe_of(torch.ones(4)), Unreadable(torch.ones(4)))
    with pytest.raises(DamagedTensor, match=r"could not read its tensor.*out of memory"):
        fetched(subscriber, subscriber.next(1), torch.zeros(4))


def test_tensors_that_cost_no_memory_never_hold_the_reference_back():
    publisher, subscriber = connected(window_bytes=8)
    tensors = [torch.full((100,), float(n)) for n in range(3)]
    for ordinal, tensor in enumerate(tensors):
        publisher.publish(probe_of(tensor, ordinal), Kept(tensor), is_free=True)
    assert all(fetched(subscriber, subscriber.next(1), tensor + 1).equal(tensor) for tensor in tensors)


def test_probes_arrive_whole_though_batches_and_descriptors_run_out(monkeypatch):
    monkeypatch.setattr("pairing.pair.worker.publisher._MAX_BATCH", 7)
    monkeypatch.setattr("pairing.pair.worker.publisher._MAX_DESCRIPTORS", 5)
    publisher, subscriber = connected(window_bytes=8)
    rng, sent = random.Random(0), []
    for ordinal in range(200):
        context = Context(rng.choice(list(CallKind)), rng.random() < 0.1, rng.choice([0, ordinal]))
        sent.append(probe_of(torch.tensor(ordinal), ordinal, rng.choice("ab"))._replace(context=context))
        publisher.publish(sent[-1], None)
    publisher.end_stage()
    assert list(iter(lambda: subscriber.next(1), None)) == sent


def test_a_silent_publisher_is_waited_for_once_and_heard_again_later():
    publisher, subscriber = connected(window_bytes=8)
    assert subscriber.next(1, timeout=0.01) is subscriber.next(1, timeout=3600) is None
    publisher.publish(probe := probe_of(torch.ones(1)), Kept(torch.ones(1)))
    assert subscriber.next(1) == probe
