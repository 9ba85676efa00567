"""`Guarded` on a GPU: its generator, digests that wait on the device, and snapshots that stay off it."""

import gc
from itertools import count

import pytest
import torch
from torch import nn

from pairing.guarded import Guarded
from tests.support.devices import GPU, needs_gpu
from tests.support.guarded import weights_of

pytestmark = needs_gpu


def bytes_on_the_device():
    tensors = (each for each in gc.get_objects() if issubclass(type(each), torch.Tensor) and each.device.type == GPU)
    return sum({each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}.values())


@pytest.mark.extended
def test_a_wrong_update_is_undone_from_a_snapshot_on_the_host(tmp_path):
    def train(strikes):
        def strike(*_):
            if next(updates) == strikes:
                model[0].weight.data[0, 0] = torch.nan

        gc.collect()
        torch.manual_seed(0)
        before, updates = bytes_on_the_device(), count(1)
        model = nn.Sequential(nn.Linear(64, 256), nn.Dropout(), nn.Linear(256, 1)).to(GPU)
        optimizer = torch.optim.AdamW(model.parameters())
        optimizer.register_step_post_hook(strike)
        with Guarded(model, optimizer, clip=1.0, out=tmp_path / "run", snapshot_every=2) as guarded:
            for _ in range(5):
                guarded.step(lambda inputs: model(inputs).square().mean(), torch.randn(32, 64).to(GPU))
            held = (bytes_on_the_device() - before) / sum(each.nbytes for each in model.parameters())
        return weights_of(model), {(each.outcome, each.fault_step) for each in guarded.alarms}, held

    (healthy, _, held), (weights, alarms, _) = train(strikes=None), train(strikes=4)
    assert (weights, alarms) == (healthy, {("corruption", 4)})
    assert 4 <= held < 4.5  # The weights, their gradients and Adam's two moments, and a few batches.
