import pytest
import torch

from pairing.probe.digest import KernelLanes, Lanes
from tests.support.devices import needs_cuda

pytestmark = needs_cuda


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
def test_the_kernel_gives_the_plain_forms_values(dtype):
    torch.manual_seed(0)
    kernel, plain = KernelLanes(), Lanes()
    for shape in [(), (0,), (7,), (7,), (4097,), (300, 1001)]:
        tensor = (torch.randn(shape) * 2).to(dtype).t()
        kernel.add(tensor.cuda()), plain.add(tensor)
    assert kernel.read() == plain.read()
