import pytest
import torch

from pairing.config.options import Job, Mode
from pairing.probe.digest import digest
from pairing.probe.keys import Phase
from pairing.probe.tap import Tap
from pairing.probe.tensors import in_place_of
from pairing.worker.policies import Policy
from pairing.workload.devices import open_device
from pairing.workload.inputs import load_inputs
from pairing.workload.mesh import Mesh
from pairing.workload.trainer import Trainer
from tests.support.devices import needs_xla

pytestmark = needs_xla


@pytest.fixture(scope="module")
def device(no_cloud_lookups):
    return open_device("xla", 0, 1)[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.uint8])
def test_the_digest_in_the_graph_is_that_of_the_plain_form(device, dtype):
    tensor = (torch.randn(33, 8, generator=torch.Generator().manual_seed(0)) * 1e3).to(dtype)
    for other in (tensor > 9, tensor[:, 1:], tensor[0, 0], tensor[:0]):
        assert digest(other.to(device)) == digest(other, as_on=device)
    assert digest(tensor.to(device)) == digest(tensor, as_on=device) != digest(tensor.flip(0).to(device))


class Overwriting(Policy):
    """Replaces tensors with their own values from the host, as a suspect does after a mismatch."""

    phases = ()

    def _treat(self, probe, tensor, how):
        return in_place_of(tensor, tensor.cpu()) if probe.key.phase in self.phases else None


def take_step(trainer, policy, step):
    """In the driver's order, with the update before this one settled late."""

    def compute():
        gradients = trainer.compute(step, policy)
        return gradients, policy.wait(torch.stack([gradients.loss, gradients.square]))

    gradients, figures = compute()
    if overwrites := policy.resolve(step - 1):
        trainer.overwrite_state(overwrites), trainer.gather_weights(), policy.discard(step)
        gradients, figures = compute()
    gradients = trainer.resolve(step, gradients, policy)
    trainer.apply(step, gradients, policy)
    return figures


@pytest.mark.parametrize("mode", [Mode.LOCKSTEP, Mode.PARAM_SYNC])
def test_compilations_stop_and_an_overwrite_starts_none(device, model, mode):
    from torch_xla.debug import metrics

    job, policy = Job(model=model, init="random", seq_len=8, steps=12, mode=mode), Overwriting(mode)
    ours, on_cpu = (
        Trainer(job, load_inputs(job), Mesh(), *each) for each in ((device, policy), (torch.device("cpu"), Tap()))
    )
    compilations = []
    for step in range(1, 12):
        policy.phases = list(Phase)[step - 4 : step - 3] if step > 3 else ()
        expected = on_cpu.compute(step, Tap())
        assert take_step(ours, policy, step) == pytest.approx([expected.loss.item(), expected.square.item()], rel=1e-3)
        on_cpu.apply(step, expected, Tap())
        compilations.append(metrics.metric_data("CompileTime")[0])
    assert len(set(compilations[2:])) == 1, compilations
    assert not [name for name in metrics.counter_names() if name.startswith("aten::")], (
        "an operator fell back to the CPU"
    )
