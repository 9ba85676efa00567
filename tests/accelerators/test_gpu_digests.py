import threading

import pytest
import torch
from hypothesis import given, settings

from pairing.hardware.gpus import gpu_module
from pairing.probe.digest import Digests, digest, digest_on_host
from pairing.probe.transfers import Kept, blocks_of
from tests.support.devices import GPU, NUM_GPUS, needs_gpu, synchronizations
from tests.support.tensors import strided_tensors

pytestmark = needs_gpu


@settings(max_examples=150)
@given(strided_tensors())
def test_any_tensor_has_the_digest_that_the_host_computes(tensor):
    memory = tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0).to(GPU)
    same = memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    assert digest(same) == digest_on_host(tensor, GPU)


def test_many_digests_and_numbers_take_one_wait_and_are_of_the_values_at_their_launch():
    torch.manual_seed(0)
    tensors = [torch.randn(size) for size in (*[7] * 1100, 0, 4097, 300_001)]
    there, digests = [each.to(GPU) for each in tensors], Digests()
    digest(there[0])  # The first tries the kernel out.
    with synchronizations() as count:
        taken, number = list(map(digests.add, there)), digests.number(there[0][0])
        digests.launch()
        torch._foreach_zero_(there)
        assert list(map(int, taken)) == [digest_on_host(each, GPU) for each in tensors]
        assert (number(), count()) == (tensors[0][0].item(), 1)


def test_a_digest_follows_the_stream_that_computes_its_tensor():
    digests = Digests()
    with gpu_module().stream(gpu_module().Stream()):
        taken = digests.add(torch.ones(1 << 20, device=GPU) * 3)
        digests.launch()
    assert int(taken) == digest_on_host(torch.full((1 << 20,), 3.0), GPU)


@pytest.mark.parametrize("copy", [False, True])
def test_another_thread_reads_a_kept_tensor_and_stays_on_its_gpu(copy):
    digest(tensor := torch.arange(9, device=torch.device(GPU, NUM_GPUS - 1)))
    kept, seen = Kept(tensor, copy=copy), []

    def read():
        with kept.reading():
            seen.extend(each.tolist() for each in blocks_of(kept.tensor))
        seen.append(gpu_module().current_device())

    (thread := threading.Thread(target=read)).start()
    thread.join()
    assert seen == [list(range(9)), NUM_GPUS - 1]
