import json
import os
import platform
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.commands import QUICK, free_address, inject, pairing, wait_until
from tests.support.programs import ROOT, program


def free_port():
    return free_address().rpartition(":")[2]


@pytest.fixture
def slurm(monkeypatch):
    """Debian's Slurm, with the nodes `good` and `flagged` on this machine."""
    munged, slurmctld, slurmd = map(program, ("munged", "slurmctld", "slurmd"))
    if os.geteuid():
        pytest.skip("slurmd needs root")
    with tempfile.TemporaryDirectory() as name:
        home, host = Path(name), platform.node().partition(".")[0]
        home.chmod(0o755)
        (home / "key").write_bytes(os.urandom(64))
        (home / "key").chmod(0o600)
        nodes = "".join(
            f"NodeName={node} NodeHostname={host} NodeAddr=127.0.0.1 Port={free_port()}\n"
            for node in ("good", "flagged")
        )
        (home / "slurm.conf").write_text(
            f"ClusterName=test\nSlurmctldHost={host}(127.0.0.1)\nSlurmctldPort={free_port()}\nSlurmUser=root\n"
            f"AuthInfo=socket={home}/munge\nStateSaveLocation={home}\nSlurmctldPidFile={home}/ctld.pid\n"
            f"SlurmdSpoolDir={home}/%n\nSlurmdPidFile={home}/%n.pid\nProctrackType=proctrack/linuxproc\n"
            f"TaskPlugin=task/none\nMpiDefault=none\nSlurmdParameters=config_overrides\nMailProg=/bin/true\n"
            f"{nodes}PartitionName=all Nodes=ALL Default=YES\n"
        )
        monkeypatch.setenv("SLURM_CONF", str(home / "slurm.conf"))
        files = [f"--{each}={home}/munge.{each}" for each in ("pid-file", "seed-file")]
        daemons = [
            subprocess.Popen([munged, "-F", "--force", f"--socket={home}/munge", f"--key-file={home}/key", *files])
        ]
        try:
            wait_until((home / "munge").exists)
            daemons += map(
                subprocess.Popen, ([slurmctld, "-D"], *([slurmd, "-D", "-N", n] for n in ("good", "flagged")))
            )
            wait_until(lambda: output("sinfo", "--noheader", "--format=%D %T") == "2 idle")
            yield
        finally:
            for daemon in reversed(daemons):
                daemon.kill()
                daemon.wait()


def output(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, **options).stdout.strip()


def test_from_a_drained_node_to_a_verdict(slurm, tmp_path):
    (state := tmp_path / "state").mkdir()
    for name in ("faulty", "drain"):
        (state / name).write_text("2026-01-01T00:00Z FAULTY flagged")
    hook = {"PAIRING_STATE_DIR": str(state), "SLURMD_NODENAME": "flagged"}
    assert subprocess.run([ROOT / "deploy/hooks/slurm-health-check"], env=os.environ | hook).returncode == 1

    job = (*QUICK, "--model", "tiny", "--dp", "1", "--steps", "3", *inject("site=layers.*.mlp,step=2,bit=14"))
    launch = ("launch", "slurm", "--suspect", "flagged", "--reference", "good", "--port", free_port(), *job)
    launch += ("--out", tmp_path / "a run", "--json")
    refused = pairing(*launch)
    assert refused.code == 2 and output("sinfo", "-h", "-n", "flagged", "-o", "%T") == "drained"
    reserve, resume, drain, release = (line for line in refused.stderr.splitlines() if line.startswith("  scontrol"))
    subprocess.run(f"{reserve} && {resume}", shell=True, check=True, env=os.environ | {"USER": "root"})

    run = pairing(*launch, "--sbatch=--reservation=pairing-flagged")
    assert run.stdout, run.stderr
    result = json.loads(run.stdout)
    assert (run.code, result["culprit"]["host"], result["mode"]) == (11, "flagged", "param-sync")
    subprocess.run(f"{drain} && {release}", shell=True, check=True)
    assert output("sinfo", "-h", "-n", "flagged", "-o", "%T %E").startswith("drained pairing: 2026")
