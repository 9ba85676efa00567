import random
import threading
import time

import pytest
import torch

from pairing.probe.digest import digest
from pairing.probe.keys import Call, Context, Phase, Probe, ProbeKey
from pairing.worker.exchange import DamagedTensor, Exchange


def probe_of(tensor, ordinal=0, site="x"):
    return Probe(ProbeKey(1, 0, Phase.FORWARD, site, 0, 0), ordinal, tensor.numel(), 1, digest(tensor))


def connected(window_bytes, on_chunk=lambda chunk: chunk):
    def to_suspect(message):
        if message.HasField("chunk"):
            message.chunk = on_chunk(message.chunk)
        suspect.deliver(message)

    reference = Exchange(to_suspect, window_bytes, 0, on_main_thread=None)
    suspect = Exchange(reference.deliver, window_bytes, 0, on_main_thread=None)
    return reference.publisher, suspect.subscriber


def test_a_slow_suspect_holds_the_reference_to_its_window():
    publisher, subscriber = connected(window_bytes=4000)
    tensors = [torch.full((5000 if n == 30 else 100,), float(n)) for n in range(60)]
    thread = threading.Thread(
        target=lambda: [publisher.publish(probe_of(each, n), each) for n, each in enumerate(tensors)]
    )
    thread.start()
    held = []
    for tensor in tensors:
        published = subscriber.next(1)
        time.sleep(0.002)
        held.append(publisher.held_bytes)
        assert subscriber.fetch(published, like=tensor).equal(tensor)
        subscriber.release(published.ordinal)
    thread.join()
    assert 4000 <= max(held[:15]) <= 4400 and max(held) <= 4000 + 20_000


@pytest.mark.parametrize("damage", [lambda chunk: b"\xff" + chunk[1:], lambda chunk: chunk[:-1]])
def test_a_tensor_of_many_chunks_is_fetched_again_if_damaged(damage):
    sizes = []

    def on_chunk(chunk):
        sizes.append(len(chunk))
        return damage(chunk) if len(sizes) == 5 else chunk

    publisher, subscriber = connected(1 << 20, on_chunk)
    tensor = torch.arange(3_000_000.0).view(1000, -1).t()
    publisher.publish(probe_of(tensor), tensor)
    assert subscriber.fetch(subscriber.next(1), like=tensor).equal(tensor)
    assert sum(sizes) == 2 * tensor.nbytes and max(sizes) == 1 << 20


def test_a_tensor_that_never_fits_its_digest_is_never_used():
    publisher, subscriber = connected(1 << 20)
    publisher.publish(probe_of(torch.ones(4)), torch.zeros(4))
    with pytest.raises(DamagedTensor):
        subscriber.fetch(subscriber.next(1), like=torch.ones(4))


def test_tensors_that_cost_no_memory_never_hold_the_reference_back():
    publisher, subscriber = connected(window_bytes=8)
    tensors = [torch.full((100,), float(n)) for n in range(3)]
    for ordinal, tensor in enumerate(tensors):
        publisher.publish(probe_of(tensor, ordinal), tensor, is_free=True)
    assert all(subscriber.fetch(subscriber.next(1), like=tensor).equal(tensor) for tensor in tensors)


def test_probes_arrive_whole_though_batches_and_descriptors_run_out(monkeypatch):
    monkeypatch.setattr("pairing.worker.exchange._MAX_BATCH", 7)
    monkeypatch.setattr("pairing.worker.exchange._MAX_DESCRIPTORS", 5)
    publisher, subscriber = connected(window_bytes=8)
    rng, sent = random.Random(0), []
    for ordinal in range(200):
        context = Context(rng.choice(list(Call)), rng.random() < 0.1, rng.choice([0, ordinal]))
        sent.append(probe_of(torch.tensor(ordinal), ordinal, rng.choice("ab"))._replace(context=context))
        publisher.publish(sent[-1], None)
    publisher.end_stage()
    assert list(iter(lambda: subscriber.next(1), None)) == sent


def test_a_silent_publisher_is_waited_for_once_and_heard_again_later():
    publisher, subscriber = connected(window_bytes=8)
    assert subscriber.next(1, timeout=0.01) is subscriber.next(1, timeout=3600) is None
    publisher.publish(probe := probe_of(torch.ones(1)), torch.ones(1))
    assert subscriber.next(1) == probe
