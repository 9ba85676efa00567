import threading
import time

import pytest
import torch

from pairing.probe.digest import digest
from pairing.worker.exchange import DamagedTensor, Exchange


def connected(window_bytes, on_chunk=lambda chunk: chunk):
    def to_suspect(message):
        if message.HasField("chunk"):
            message.chunk = on_chunk(message.chunk)
        suspect.deliver(message)

    reference = Exchange(to_suspect, window_bytes, on_main_thread=None)
    suspect = Exchange(reference.deliver, window_bytes, on_main_thread=None)
    return reference.publisher, suspect.subscriber


def test_a_slow_suspect_holds_the_reference_to_its_window():
    publisher, subscriber = connected(window_bytes=4000)
    tensors = [torch.full((5000 if n == 30 else 100,), float(n)) for n in range(60)]
    thread = threading.Thread(target=lambda: [publisher.publish(0, digest(each), each) for each in tensors])
    thread.start()
    held = []
    for tensor in tensors:
        published = subscriber.next()
        time.sleep(0.002)
        held.append(publisher.held_bytes)
        assert subscriber.fetch(published, like=tensor).equal(tensor)
        subscriber.passed(tensor.nbytes)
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
    publisher.publish(0, digest(tensor), tensor)
    assert subscriber.fetch(subscriber.next(), like=tensor).equal(tensor)
    assert sum(sizes) == 2 * tensor.nbytes and max(sizes) == 1 << 20


def test_a_tensor_that_never_fits_its_digest_is_never_used():
    publisher, subscriber = connected(1 << 20)
    publisher.publish(0, digest(torch.ones(4)), torch.zeros(4))
    with pytest.raises(DamagedTensor):
        subscriber.fetch(subscriber.next(), like=torch.ones(4))


def test_tensors_that_cost_no_memory_never_hold_the_reference_back():
    publisher, subscriber = connected(window_bytes=8)
    tensors = [torch.full((100,), float(n)) for n in range(3)]
    for tensor in tensors:
        publisher.publish(0, digest(tensor), tensor, is_free=True)
    assert all(subscriber.fetch(subscriber.next(), like=tensor).equal(tensor) for tensor in tensors)
