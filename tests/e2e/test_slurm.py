import json
import os
import platform
import shlex
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.commands import PAIRING, QUICK, free_address, inject, pairing, wait_until
from tests.support.defective_pairs import SILU
from tests.support.kernels import Defect
from tests.support.programs import ROOT, SCRIPTS, program
from tests.support.watching import FOR_EVER

NOTES_ITS_GPUS = """import os, pathlib, torch
pathlib.Path(os.environ["SLURMD_NODENAME"]).write_text(os.environ["SLURM_STEP_GPUS"])
torch.nn.ReLU()(torch.ones(2))"""


def free_port():
    return free_address().rpartition(":")[2]


@pytest.fixture
def slurm(request, monkeypatch):
    """Debian's Slurm on this machine, with the nodes `good` and `flagged`. Its parameter gives nodes and their GPUs."""
    gpus = getattr(request, "param", {})
    names, gpus = list(gpus or ("good", "flagged")), {node: count for node, count in gpus.items() if count}
    munged, slurmctld, slurmd = map(program, ("munged", "slurmctld", "slurmd"))
    if os.geteuid():
        pytest.skip("slurmd needs root")
    with tempfile.TemporaryDirectory() as name:
        home, host = Path(name), platform.node().partition(".")[0]
        home.chmod(0o755)
        (home / "key").write_bytes(os.urandom(64))
        (home / "key").chmod(0o600)
        nodes = "".join(
            f"NodeName={node} NodeHostname={host} NodeAddr=127.0.0.1 Port={free_port()} CPUs=2"
            + (f" Gres=gpu:fake:{gpus[node]}\n" if gpus else "\n")
            for node in names
        )
        for number in range(max(gpus.values(), default=0)):
            os.mknod(home / f"gpu{number}", stat.S_IFCHR | 0o666, os.makedev(1, 3))
        (home / "gres.conf").write_text(
            "".join(f"NodeName={node} Name=gpu Type=fake File={home}/gpu[0-{gpus[node] - 1}]\n" for node in gpus)
        )
        (home / "slurm.conf").write_text(
            f"ClusterName=test\nSlurmctldHost={host}(127.0.0.1)\nSlurmctldPort={free_port()}\nSlurmUser=root\n"
            f"AuthInfo=socket={home}/munge\nStateSaveLocation={home}\nSlurmctldPidFile={home}/ctld.pid\n"
            f"SlurmdSpoolDir={home}/%n\nSlurmdPidFile={home}/%n.pid\nProctrackType=proctrack/linuxproc\n"
            f"TaskPlugin=task/none\nMpiDefault=none\nSlurmdParameters=config_overrides\nMailProg=/bin/true\n"
            f"SelectType=select/cons_tres\nGresTypes=gpu\n{nodes}PartitionName=all Nodes=ALL Default=YES\n"
        )
        monkeypatch.setenv("SLURM_CONF", str(home / "slurm.conf"))
        files = [f"--{each}={home}/munge.{each}" for each in ("pid-file", "seed-file")]
        daemons = [
            subprocess.Popen([munged, "-F", "--force", f"--socket={home}/munge", f"--key-file={home}/key", *files])
        ]
        try:
            wait_until((home / "munge").exists)
            daemons += map(subprocess.Popen, ([slurmctld, "-D"], *([slurmd, "-D", "-N", n] for n in names)))
            wait_until(lambda: output("sinfo", "--noheader", "--format=%D %T") == f"{len(names)} idle")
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


@pytest.mark.parametrize("slurm", [{"good": 3, "flagged": 2}], indirect=True)
@pytest.mark.extended
def test_each_worker_gets_its_nodes_gpus_and_the_cpu_passes_only_when_asked_for(slurm, tmp_path):
    def launch(name, *more, suspect="flagged", reference="good"):
        nodes = ("--suspect", suspect, "--reference", reference, "--port", free_port(), "--timeout", "60s")
        return pairing("launch", "slurm", *nodes, "--out", tmp_path / name, "--preset", "none", *more, cwd=tmp_path)

    asked = launch("asked", "--device", "cpu", "--", sys.executable, "-c", NOTES_ITS_GPUS)
    assert asked.code == 0, asked.stdout + asked.stderr
    assert [(tmp_path / node).read_text() for node in ("good", "flagged")] == ["0,1", "0,1"]
    for refused in (launch("job"), launch("script", "--", sys.executable, "-c", NOTES_ITS_GPUS)):
        assert refused.code == 2 and "--device cpu" in refused.stderr
    smaller = launch("smaller", suspect="good", reference="flagged")
    assert smaller.code == 2 and "has the GRES gpu:2, which cannot test all of the suspect's gpu:3" in smaller.stderr


@pytest.mark.parametrize("slurm", [{"good": 2, "flagged": 2}], indirect=True)
def test_gpus_that_are_asked_for_the_whole_job_are_shared_out_to_its_workers(slurm, tmp_path):
    nodes = "--suspect", "flagged", "--reference", "good", "--port", free_port(), "--sbatch=--gpus=4"
    run = pairing(
        "launch",
        "slurm",
        *nodes,
        "--preset",
        "none",
        "--device",
        "cpu",
        "--",
        sys.executable,
        "-c",
        NOTES_ITS_GPUS,
        cwd=tmp_path,
    )
    assert run.code == 0, run.stdout + run.stderr
    assert [(tmp_path / node).read_text() for node in ("good", "flagged")] == ["0,1", "0,1"]


@pytest.mark.parametrize("slurm", [{f"node-0{number}": 0 for number in range(1, 6)}], indirect=True)
def test_a_host_list_is_swept(slurm, tmp_path):
    job = (
        *QUICK,
        "--model",
        "tiny",
        "--dp",
        "1",
        "--rounds",
        "3",
        *inject("site=layers.1.mlp,step=3,bit=14,node=node-03"),
    )
    launch = ("launch", "slurm", "--port", free_port(), *job, "--out", tmp_path / "run", "--json", "--nodes")
    subprocess.run(["scontrol", "update", "NodeName=node-05", "State=DRAIN", "Reason=fan"], check=True)
    for nodes, why in {
        "node-[01-05]": "node-05 is IDLE+DRAIN",
        "node-[01-06]": "node-06",
        "n[1-99999999]": "limit",
    }.items():
        assert (refused := pairing(*launch, nodes)).code == 2 and why in refused.stderr
    run = pairing(*launch, "node-[01-03,04]")
    assert run.code == 11, run.stderr + (tmp_path / "run.slurm.log").read_text()
    result = json.loads(run.stdout)
    assert [(each["host"], each["verdict"]) for each in result["nodes"]] == [
        ("node-03", "faulty"),
        *((f"node-0{n}", "match") for n in (1, 2, 4)),
    ]
    assert "float32, bfloat16, float16" in result["rounds_covered"]


@pytest.mark.extended
def test_the_same_watch_line_on_every_node_stops_the_job_and_names_its_bad_one(slurm, tmp_path):
    defect = Defect(SILU).environment()
    breaks = f'[ "$SLURMD_NODENAME" = flagged ] && export {shlex.join(map("=".join, defect.items()))}; exec "$@"'
    host, _, port = free_address().rpartition(":")
    torchrun = sys.executable, "-m", "torch.distributed.run", "--nnodes", "2", "--rdzv-backend", "c10d"
    torchrun += "--rdzv-endpoint", f"{host}:{port}", "--local-addr", host, SCRIPTS / "watched.py", str(FOR_EVER), "ddp"
    watch = *PAIRING, "watch", "--coordinator", free_address(), "--budget", "10%", "--out", tmp_path / "run", "--"
    line = "srun", "--nodes", "2", "sh", "-c", breaks, "sh", *watch, *torchrun
    done = subprocess.run(
        line, capture_output=True, text=True, cwd=tmp_path, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    )
    result = json.loads((tmp_path / "run/result.json").read_text())
    assert (done.returncode, result["culprit"]["host"], result["attribution"]["op"]) == (11, "flagged", SILU), (
        done.stderr
    )
