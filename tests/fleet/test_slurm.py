import subprocess
import sys

import pytest

from pairing.cli.main import dispatch
from pairing.errors import UsageError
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


@pytest.mark.parametrize(
    ("state", "is_refused"),
    [
        ("IDLE+CLOUD+POWERED_DOWN", False),
        ("IDLE+POWERING_DOWN", False),
        ("DOWN+POWERED_DOWN", True),
        ("IDLE+DRAIN", True),
    ],
)
def test_a_node_that_slurm_wakes_on_demand_is_not_refused(dry_run, state, is_refused):
    assert dry_run(state) == (2 if is_refused else 0)


@pytest.mark.parametrize(
    ("options", "gres"), [(["--gpus=16"], "gpu:8"), (["-Gh100:4"], "gpu:h100:2"), (["-G", "2", "--qos=a"], "gpu:1")]
)
def test_the_gpus_of_the_whole_job_become_each_nodes_share(dry_run, capsys, options, gres):
    assert dry_run("IDLE", *options) == 0
    assert (script := capsys.readouterr().out).count(f"--gres={gres} ") == 3 and options[0] not in script
    with pytest.raises(UsageError, match="share equally"):
        dry_run("IDLE", "--gpus=3")


def test_gres_flags_alone_do_not_take_the_place_of_the_nodes_gpus(dry_run, capsys):
    assert dry_run("IDLE", "--gres-flags=enforce-binding") == 0 and "--gres=gpu:8 " in capsys.readouterr().out


@pytest.fixture
def dry_run(tmp_path, monkeypatch):
    def run(state, *options):
        nodes = f"NodeName=a Gres=gpu:8 State=IDLE\nNodeName=b Gres=gpu:8 State={state}"
        scontrol.write_text(f"#!/bin/sh\necho '{nodes}'")
        scontrol.chmod(0o755)
        flags = (f"--sbatch={each}" for each in options)
        return dispatch(["launch", "slurm", "--suspect", "b", "--reference", "a", "--dry-run", *flags])

    scontrol = tmp_path / "scontrol"
    monkeypatch.setenv("PATH", str(tmp_path))
    return run
