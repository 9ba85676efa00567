import asyncio
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from pairing.builtin.architecture import PRESETS
from pairing.builtin.job_workload import BuiltIn
from pairing.builtin.sizing import sized
from pairing.cli.main import build_app
from pairing.config.job import Job
from pairing.config.presets import with_config
from pairing.fleet.slurm import SlurmJob
from pairing.hardware.inventory import Capacity
from pairing.pair.coordinator.router import Connection, PeerId, Router
from pairing.pair.coordinator.runs import shut_down_workers
from pairing.pair.protocol import pairing_pb2 as pb
from pairing.pair.worker.node import mark_faulty
from pairing.probe.keys import Role, WorkloadKind
from pairing.store.kinds import RunKind
from pairing.store.state import RunState
from tests.support.events import changed, handshake, mismatch, replay
from tests.support.programs import ROOT, program


def assert_is_a_valid_command(arguments):
    command, _, _ = build_app().parse_args(arguments, exit_on_error=False)
    assert command.__name__ == arguments[0]


def test_the_chart_is_valid_pins_each_pod_and_never_retries():
    values = "suspect=node-17,reference=node-3,image=pairing:1,podMonitor.enabled=true,stateDir=/x,args={--duration,8h}"
    values += ",runtimeClassName=nvidia"
    line = [program("helm"), "template", "trial", ROOT / "deploy/helm/pairing", "--set", values]
    rendered = list(filter(None, yaml.safe_load_all(subprocess.check_output(line))))
    assert sorted(each["kind"] for each in rendered) == [
        "Job",
        "Job",
        "Job",
        "PersistentVolumeClaim",
        "PodMonitor",
        "Service",
    ]
    for resource in rendered:
        if resource["kind"] != "PodMonitor":
            kubernetes_validate.validate(resource, "1.32", strict=True)

    jobs = {each["metadata"]["name"]: each["spec"] for each in rendered if each["kind"] == "Job"}
    for name, node in {"coordinator": "node-3", "reference": "node-3", "suspect": "node-17"}.items():
        job, pod = jobs[f"trial-{name}"], jobs[f"trial-{name}"]["template"]["spec"]
        (container,) = pod["containers"]
        assert (job["backoffLimit"], pod["restartPolicy"]) == (0, "Never") and f"['{node}']" in str(pod["affinity"])
        assert {"key": "node.kubernetes.io/unschedulable", "operator": "Exists"} in pod["tolerations"]
        assert pod.get("runtimeClassName") == (None if name == "coordinator" else "nvidia")
        assert_is_a_valid_command(container["args"])
        assert "--preset=soak" in container["args"] or container["resources"]["limits"] == {"nvidia.com/gpu": 8}


def test_the_dockerfile_and_the_compose_file_lint():
    assert subprocess.run([Path(sys.executable).with_name("hadolint"), ROOT / "Dockerfile"]).returncode == 0
    line = [program("docker-compose"), "--file", ROOT / "deploy/compose.yaml", "config"]
    services = yaml.safe_load(subprocess.check_output(line, env=os.environ | {"PAIRING_TOKEN": "x"}))["services"]
    for name in ("coordinator", "reference", "suspect"):
        assert_is_a_valid_command(services[name]["command"])


def test_the_soak_loads_every_device_and_flags_override_it():
    def soak_on(host, **flags):
        return sized(BuiltIn.accept(with_config(flags, None, default_preset="soak"), RunKind.PAIR), [host])

    soak = soak_on(Capacity(96, 8, 80 << 30))
    assert (soak.mode, soak.dtype, soak.dp, soak.duration_seconds) == ("param-sync", "bfloat16", 8, 3600)
    smaller = soak_on(Capacity(96, 8, 16 << 30), preset="soak", tp=2, duration="5m")
    assert (smaller.dp, smaller.duration) == (4, "5m") and PRESETS[smaller.model].num_layers < PRESETS[
        soak.model
    ].num_layers


def test_a_users_words_stay_words_in_the_batch_script(tmp_path):
    command = ("python", "a b.py", "$(touch gotcha)", "; touch gotcha")
    pair = SlurmJob({"a": Role.REFERENCE, "b": Role.SUSPECT}, Job(duration="2h"), tmp_path / "run", command)
    srun = 'srun() { printf "%s\\n" "$@"; return 11; }\n'
    done = subprocess.run(["bash", "-c", srun + pair.script("a")], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 11 and set(command) <= set(done.stdout.splitlines()) and not list(tmp_path.iterdir())
    assert "--time=150" in pair.sbatch_line()


@pytest.mark.parametrize(
    ("start", "unrepeated", "marked"),
    [
        (handshake(Job()), ([], [1]), ["flagged"]),
        (handshake(Job()), ([1], []), ["good"]),
        (handshake(Job()), ([], []), []),
        (handshake(Job(inject=["site=x"])), ([], [1]), []),
        (changed(handshake(Job()), workload=WorkloadKind.SCRIPT), ([], [1]), []),
        (changed(handshake(), Role.SUSPECT, 0, host="other"), ([], [0, 1]), []),
    ],
)
def test_only_the_known_host_of_a_real_fault_is_told_to_mark_itself(start, unrepeated, marked):
    async def told():
        router = Router(tuple(Role))
        for peer_id, host in (
            (PeerId(Role.REFERENCE), "good"),
            (PeerId(Role.SUSPECT), "flagged"),
            (PeerId(Role.SUSPECT, None, 1), "other"),
        ):
            router.connections[peer_id] = Connection(peer_id, pb.Hello(host=host))
        await shut_down_workers(router, RunState.of([*start, mismatch(1), *replay(1, *unrepeated)]), restart=False)
        ends = {
            connection.hello.host: pb.Message.FromString(*connection.mailbox.next_frame().messages)
            for connection in router.connections.values()
        }
        return [host for host, message in ends.items() if message.end.is_culprit]

    assert asyncio.run(told()) == marked


@pytest.mark.parametrize("hook", ["slurm-health-check", "node-problem-detector"])
def test_a_hook_reports_the_mark_until_it_is_cleared_and_drains_nothing_unasked(hook, tmp_path, monkeypatch):
    monkeypatch.setenv("PAIRING_STATE_DIR", str(tmp_path))

    def run():
        return subprocess.run([ROOT / "deploy/hooks" / hook], capture_output=True, text=True)

    assert run().returncode == 0
    mark_faulty("FAULTY node-17: take it out of router\n" + "why " * 200)
    marked = run()
    assert (marked.returncode, marked.stderr) == (1, "") and "FAULTY node-17" in marked.stdout
    assert len(marked.stdout) <= (80 if hook == "node-problem-detector" else 256)
    (tmp_path / "faulty").unlink()
    assert run().returncode == 0


def test_the_health_check_drains_with_no_path_wherever_slurm_is_installed(tmp_path):
    for folder in ("sbin", "bin"):
        (tmp_path / folder).mkdir()
    slurmd, scontrol = shutil.copy("/bin/sh", tmp_path / "sbin/slurmd"), tmp_path / "bin/scontrol"
    scontrol.write_text(f'#!/bin/sh\necho "$@" >{tmp_path}/asked\n'), scontrol.chmod(0o755)
    (tmp_path / "faulty").write_text("FAULTY\n"), (tmp_path / "drain").touch()
    hook = f"PAIRING_STATE_DIR={tmp_path} SLURMD_NODENAME=n7 {ROOT}/deploy/hooks/slurm-health-check; exit"
    assert subprocess.run([slurmd, "-c", hook], env={}).returncode == 1
    assert (tmp_path / "asked").read_text() == "update NodeName=n7 State=DRAIN Reason=pairing: FAULTY\n"


def test_a_lone_bar_keeps_its_label_in_grafana():
    panels = json.loads((ROOT / "deploy/grafana/dashboards/pairing.json").read_text())["panels"]
    gauges = [each for each in panels if each["type"] == "bargauge"]
    for gauge in gauges:
        legend = re.sub(r"{{(\w+)}}", r"${__field.labels.\1}", gauge["targets"][0]["legendFormat"])
        assert gauge["fieldConfig"]["defaults"]["displayName"] == legend
    assert gauges
