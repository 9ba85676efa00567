import pytest
import torch

from tests.support.commands import QUICK

JOB = (*QUICK, "--steps", "4")


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() == "DEFAULT", reason="this CPU has no other capability")
def test_another_cpu_capability_is_not_comparable(cluster):
    cluster.worker("suspect", env={"ATEN_CPU_CAPABILITY": "default"}), cluster.worker("reference")
    cluster.coordinator(*QUICK, "--steps", "2")
    run = cluster.finish()
    assert run.code == cluster.finish("suspect").code == 12 and "ATEN_CPU_CAPABILITY" in run.result["reason"]


def test_environments_that_differ_in_nothing_that_matters_match_in_any_start_order(cluster):
    cluster.worker("suspect", env={"NCCL_ALGO": "Tree"}), cluster.coordinator(*JOB), cluster.worker("reference")
    assert [cluster.finish(name).code for name in ("coordinator", "reference", "suspect")] == [0, 0, 0]


def test_other_data_and_other_weights_are_named(cluster, tmp_path, llama_folder):
    (tmp_path / "other.txt").write_text("other words " * 20)
    cluster.coordinator(*JOB, "--model", llama_folder[True]), cluster.worker("reference")
    cluster.worker("suspect", "--data", tmp_path / "other.txt", "--model", llama_folder[False])
    run = cluster.finish()
    assert run.code == 12 and run.stdout.splitlines()[0].endswith("the same architecture, data, weights")
