import re
from collections import Counter

import pytest
import torch

from pairing.builtin.devices import open_device
from pairing.config.comparison import Mode
from pairing.config.job import Job
from pairing.pair.worker.policies import policy_for
from pairing.pair.worker.session import Session
from pairing.probe.digest import digest, digest_on_host
from pairing.probe.keys import Phase
from pairing.probe.prober import Prober
from pairing.probe.tensors import in_place_of
from pairing.store.kinds import RunKind
from tests.support.commands import pairing
from tests.support.devices import needs_xla
from tests.support.memory import run_job
from tests.support.training import NO_TAP, trainer_for

pytestmark = needs_xla


@pytest.fixture(scope="module")
def device(no_cloud_lookups):
    return open_device("xla", 0, 1)[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.uint8])
def test_the_digest_in_the_graph_is_that_of_the_plain_form(device, dtype):
    tensor = (torch.randn(33, 8, generator=torch.Generator().manual_seed(0)) * 1e3).to(dtype)
    for other in (tensor > 9, tensor[:, 1:], tensor[0, 0], tensor[:0]):
        assert digest(other.to(device)) == digest_on_host(other, "xla")
    assert digest(tensor.to(device)) == digest_on_host(tensor, "xla") != digest(tensor.flip(0).to(device))


@pytest.mark.parametrize("mode", [Mode.LOCKSTEP, Mode.PARAM_SYNC])
def test_compilations_stop_and_an_overwrite_starts_none(device, model, mode, tmp_path, monkeypatch):
    from torch_xla.debug import metrics

    def overwrite(prober, probes, tensors):
        """Replaces one phase's tensors a step with their own values from the host, as a suspect does."""
        prober.kept_phases, step = policy_for(job).overwritten, probes[0].key.step
        due = list(Phase)[step - 4 : step - 3] if step > 3 else []
        kept = ((probe.key, each) for probe, each in zip(probes, tensors, strict=True) if each is not None)
        return {key: in_place_of(each, each.cpu()) for key, each in kept if key.phase in due}

    def end_compute(session, report, end_compute=Session.end_compute):
        figures.extend([report.loss, report.gradient_square])
        compilations.append(metrics.metric_data("CompileTime")[0])
        return end_compute(session, report)

    job, figures, compilations = Job(model=model, init="random", seq_len=8, batch_size=2, steps=12, mode=mode), [], []
    monkeypatch.setattr(Prober, "_compare", overwrite)
    monkeypatch.setattr(Session, "end_compute", end_compute)
    assert run_job(tmp_path, kind=RunKind.TRAIN, **job.model_dump() | {"device": "xla"}).result["steps"] == 12

    on_cpu, expected = trainer_for(job), []
    for step in range(1, 13):
        gradients = on_cpu.compute(step, NO_TAP)
        expected += [gradients.loss.item(), gradients.square.item()]
        on_cpu.apply(step, gradients, NO_TAP)
    assert figures == pytest.approx(expected, rel=1e-3)
    assert len(set(compilations[2:])) == 1, compilations
    assert not [name for name in metrics.counter_names() if name.startswith("aten::")], (
        "an operator fell back to the CPU"
    )


def test_every_step_of_both_sides_runs_the_same_graphs(model, tmp_path):
    job = "--device", "xla", "--model", model, "--init", "random", "--seq-len", "8", "--mode", "drift", "--steps", "200"
    assert pairing("run", *job, out=tmp_path, env={"PT_XLA_DEBUG_LEVEL": "2"}).code == 0
    reference, suspect = (
        re.findall(r"Execution Analysis: +Graph Hash: (\w+)", (tmp_path / "logs" / f"{side}.log").read_text())
        for side in ("reference", "suspect")
    )
    assert reference == suspect and set(Counter(reference).values()) == {1, 200}
