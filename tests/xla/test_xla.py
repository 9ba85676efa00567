"""On PJRT's CPU device. Run these with `scripts/test --xla`."""

import importlib.util
import os

import pytest
import torch

from pairing.job.architecture import PRESETS
from pairing.job.keys import Phase
from pairing.job.options import Job, Mode
from pairing.probe.bits import in_place_of
from pairing.probe.digest import digest
from pairing.probe.tap import Tap
from pairing.worker.policies import Policy
from pairing.workload.devices import open_device
from pairing.workload.materials import load_materials
from pairing.workload.mesh import Mesh
from pairing.workload.trainer import Trainer
from tests.support.commands import inject, pairing

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch_xla"), reason="run scripts/test --xla")


@pytest.fixture(scope="module", autouse=True)
def device():
    os.environ.update(PJRT_DEVICE="CPU", TPU_SKIP_MDS_QUERY="1")
    return open_device("xla", 0, 1)[0]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    import json

    folder = tmp_path_factory.mktemp("model")
    (folder / "config.json").write_text(
        json.dumps(PRESETS["tiny"].to_config() | {"num_hidden_layers": 1, "num_key_value_heads": 2})
    )
    return str(folder)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_the_digest_in_the_graph_is_that_of_the_plain_form(device, dtype):
    tensor = (torch.randn(33, 7, generator=torch.Generator().manual_seed(0)) * 1e3).to(dtype)
    assert digest(tensor.to(device)) == digest(tensor, as_on=device) != digest(tensor.flip(0).to(device))


class Overwriting(Policy):
    """Replaces tensors with their own values from the host, as a suspect does after a mismatch."""

    phases = ()

    def _treat(self, probe, tensor, how):
        return in_place_of(tensor, tensor.cpu()) if probe.key.phase in self.phases else tensor


@pytest.mark.parametrize("mode", [Mode.LOCKSTEP, Mode.PARAM_SYNC])
def test_compilations_stop_and_an_overwrite_starts_none(device, model, mode):
    from torch_xla.debug import metrics

    job, policy = Job(model=model, init="random", seq_len=8, steps=12, mode=mode), Overwriting(mode)
    ours, on_cpu = (
        Trainer(job, load_materials(job), Mesh(), *each) for each in ((device, policy), (torch.device("cpu"), Tap()))
    )
    compilations = []
    for step in range(1, 11):
        policy.phases = list(Phase)[step - 4 : step - 3] if step > 3 else ()
        gradients, expected = ours.compute(step, policy), on_cpu.compute(step, Tap())
        assert gradients.read() == pytest.approx(expected.read(), rel=1e-3)
        ours.apply(step, gradients, policy), on_cpu.apply(step, expected, Tap())
        del gradients
        compilations.append(metrics.metric_data("CompileTime")[0])
    assert len(set(compilations[2:])) == 1, compilations
    assert not [name for name in metrics.counter_names() if name.startswith("aten::")], (
        "an operator fell back to the CPU"
    )


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "how",
    [("--tp", "2", "--dp", "2"), ("--mode", "param-sync", "--dtype", "bfloat16"), ("--mode", "drift")],
    ids=" ".join,
)
def test_a_one_bit_fault_is_placed_blamed_and_isolated(model, tmp_path, how):
    job = ("--device", "xla", "--model", model, "--init", "random", "--seq-len", "8", "--steps", "4", *how)
    run = pairing("run", *job, *inject("site=layers.0.mlp,step=3,rank=0,bit=6"), out=tmp_path / "pair")
    assert (run.code, run.place, run.result["culprit"]["role"]) == (11, (3, 0, "forward", "layers.0.mlp"), "suspect")
    if "--tp" in how:
        assert run.result["mismatched"] == {"tensors": 1, "elements": 1} and len(run.digests) == 1
    elif "param-sync" in how:
        assert not run.events("step")[4].mismatched
        assert run.digests == pairing("train", *job, out=tmp_path / "alone").digests


def test_a_healthy_pair_matches(model, tmp_path):
    run = pairing(
        "run", "--device", "xla", "--model", model, "--init", "random", "--seq-len", "8", "--steps", "3", out=tmp_path
    )
    assert run.code == 0 and "XLA CPU" in run.stdout
