import json
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from pairing.store.kinds import RunKind
from tests.support.commands import QUICK, free_address, inject, pairing
from tests.support.memory import run_job


@pytest.mark.smoke
def test_real_processes_train_as_the_threads_of_other_tests_do(tmp_path):
    alone = run_job(tmp_path / "alone", kind=RunKind.TRAIN, tp=2, dp=2, steps=3, dtype="bfloat16")
    run = pairing(
        "run", *QUICK, "--tp", "2", "--dp", "2", "--steps", "3", "--dtype", "bfloat16", "--json", out=tmp_path / "run"
    )
    assert (run.code, run.result["verdict"]) == (0, "match")
    assert json.loads(run.stdout) == run.result and all(json.loads(line) for line in run.stderr.splitlines())
    assert run.result["workers"]["suspect"]["losses"] == pytest.approx(
        alone.result["workers"]["reference"]["losses"], rel=1e-3
    )
    assert len(run.digests) == 1


def test_metrics_are_served_while_the_job_runs(cluster):
    http = free_address()
    cluster.pair(*QUICK, "--duration", "5m", "--http", http, *inject("site=layers.0.mlp,step=1,elements=3"))
    families = text_string_to_metric_families(urllib.request.urlopen(f"http://{http}/metrics").read().decode())
    samples = [sample for family in families for sample in family.samples]

    def total(name, **labels):
        return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())

    assert total("pairing_elements_mismatched_total") == total("pairing_elements_mismatched_total", kind="mlp") == 3
    assert total("pairing_verdict") == total("pairing_verdict", verdict="faulty") == 1
    for name in ("steps_total", "tensors_compared_total", "loss", "wire_bytes_total", "mismatch_severity"):
        assert total(f"pairing_{name}") > 0
    assert urllib.request.urlopen(f"http://{http}/healthz").status == 200
