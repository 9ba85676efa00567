import subprocess
import sys

import pytest

from pairing.cli.main import dispatch
from pairing.fleet.slurm import accelerators_in


@pytest.mark.parametrize(
    ("gres", "accelerators"),
    [
        ("(null)", {}),
        ("gpu:8", {"gpu": 8}),
        ("gpu", {"gpu": 1}),
        ("gpu:h100:4(S:0-1),gpu:1g.10gb:7(S:0,2),mps:400", {"gpu": 11}),
        ("shard:gpu:16,gpumem:no_consume:80G,gpu:2080:2", {"gpu": 2}),
        ("bandwidth:lustre:no_consume:4G,neuron:16,gpu:0", {"neuron": 16}),
    ],
)
def test_a_nodes_accelerators_are_read_from_its_gres(gres, accelerators):
    assert accelerators_in(gres) == accelerators


def test_no_argument_ends_the_here_document_of_a_dry_run(tmp_path, capsys, monkeypatch):
    argument = "x\nSCRIPT\ntouch escaped\nSCRIPT_\ntouch escaped\n"
    with monkeypatch.context() as without_slurm:
        without_slurm.setenv("PATH", "")
        dispatch(["launch", "slurm", "--suspect", "a", "--reference", "b", "--dry-run", "--", sys.executable, argument])
    shell = ["bash", "-c", f"sbatch() {{ cat; }}; {capsys.readouterr().out}"]
    submitted = subprocess.run(shell, capture_output=True, text=True, cwd=tmp_path).stdout
    assert submitted.count(argument) == 2 and not (tmp_path / "escaped").exists()
