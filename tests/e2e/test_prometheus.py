import json
import platform
import subprocess
import urllib.parse
import urllib.request
from contextlib import suppress

import pytest

from tests.support.commands import QUICK, free_address, inject, pairing, wait_until
from tests.support.defective_pairs import SILU
from tests.support.kernels import Defect
from tests.support.programs import ROOT, program
from tests.support.watching import FOR_EVER, LIFTED
from tests.support.watching import job as job_of

FAULT = "site=layers.2.mlp,step=2..100000,rank=1,bit=20,elements=2"
MODES = ("lockstep", "param-sync", "drift")


@pytest.fixture
def prometheus(tmp_path):
    """The shipped configuration, but for its targets and its pace."""
    address, targets = free_address(), {mode: free_address() for mode in (*MODES, "sweep", "watch")}
    config = (ROOT / "deploy/prometheus/prometheus.yml").read_text().replace("15s", "1s")
    config = config.replace('["coordinator:9411"]', json.dumps(list(targets.values())))
    (tmp_path / "prometheus.yml").write_text(config.replace("alerts.yml", f"{ROOT}/deploy/prometheus/alerts.yml"))

    def query(expression):
        with suppress(OSError):
            url = f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
            found = json.load(urllib.request.urlopen(url))["data"]["result"]
            return {tuple(each["metric"].values()): float(each["value"][1]) for each in found}

    with subprocess.Popen(
        [
            program("prometheus"),
            f"--web.listen-address={address}",
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
        ],
        cwd=tmp_path,
    ) as server:
        yield query, targets
        server.kill()


def test_the_alert_fires_and_every_dashboard_query_answers(prometheus, cluster, tmp_path):
    query, targets = prometheus
    swept = (*QUICK, "--rounds", "2", "--linger", "5m", *inject("site=head,step=1,node=a"), "--nodes", "a,b")
    cluster.start(
        "sweep",
        "sweep",
        *swept,
        "--listen",
        cluster.address,
        "--http",
        targets.pop("sweep"),
        "--out",
        tmp_path / "sweep",
    )
    watched = "--http", targets.pop("watch"), "--out", tmp_path / "watch", "--linger", "5m", *LIFTED
    cluster.start(
        "watch", "watch", *watched, "--", *job_of(FOR_EVER), env=Defect(SILU, 0.3).environment() | {"PAUSE": "0.05"}
    )
    for host in "ab":
        cluster.start(host, "worker", "--coordinator", cluster.address, "--host", host)
    for mode, http in targets.items():
        length = ("--duration", "5m") if mode == "lockstep" else ("--steps", "3", "--linger", "5m")
        job = (*QUICK, "--tp", "2", "--mode", mode, *length, *inject(FAULT), "--textfile", tmp_path / f"{mode}.prom")
        cluster.start(mode, "run", *job, "--http", http, "--out", tmp_path / mode)
    wait_until(
        lambda: query(
            "count(pairing_running == 0) == 4 and max(increase(pairing_steps_total{pair='lockstep'}[1m])) > 9"
        ),
        200,
    )
    assert wait_until(lambda: query('ALERTS{alertname="PairingFaultyNode", pair="lockstep", injected="true"}'))
    assert query('ALERTS{alertname="PairingMismatch", alertstate="firing", pair="lockstep"}')

    assert wait_until(
        lambda: query('ALERTS{alertname="PairingSweptNodeFaulty", hostname="a", Hostname="a", injected="true"}')
    )

    answers, usual = {}, "lockstep"
    for panel in json.loads((ROOT / "deploy/grafana/dashboards/pairing.json").read_text())["panels"]:
        if panel["type"] == "row":
            usual = panel["title"].lower()
            continue
        pair = {"Gradient noise-to-signal": "param-sync", "Parameter drift": "drift"}.get(panel["title"], usual)
        (expression,) = (target["expr"] for target in panel["targets"])
        for name, value in {
            "pair": pair,
            "rank": ".*",
            "phase": ".*",
            "__rate_interval": "1m",
            "__range": "5m",
        }.items():
            expression = expression.replace(f"${name}", value)
        answers[panel["title"]] = query(expression)
    assert all(answers.values()), answers

    def above_zero(title):
        return [labels for labels, value in answers[title].items() if value > 0]

    assert answers["Verdict so far"] == {("faulty",): 1} and answers["Run"] == {("true", "lockstep"): 1}
    assert answers["First divergence (the value is its step)"] == {("forward", "1", "layers.2.mlp"): 2}
    assert [(host, *rest) for host, _, *rest in answers["Culprit"]] == [(platform.node(), "1", "suspect")]
    assert (above_zero("Mismatches by layer"), above_zero("Mismatches by rank")) == ([("2",)], [("1",)])
    assert (above_zero("Flipped bits"), above_zero("Recent mismatches")) == ([("20",)], [("mlp", "forward", "1")])
    assert answers["Mismatch frequency"] == {("mlp", "forward"): pytest.approx(2 / (2 * 4 * 16 * 2 * 128), rel=0.3)}
    assert 1 / 16 < answers["Worst mismatch severity"]["mlp", "forward"] <= 1 / 8 and len(answers["Devices"]) == 4
    assert answers["Parameter drift"][()] == pytest.approx(
        json.loads((tmp_path / "drift/result.json").read_text())["drift"]
    )

    assert answers["Nodes by verdict"] == {("faulty",): 1, ("match",): 1}
    assert answers["Share of rounds that differ"]["a",] == 0.5

    assert query('ALERTS{alertname="PairingFaultyNode", pair="watch", injected="false"}')
    assert query('ALERTS{alertname="PairingCheckFailed", pair="watch"}') and answers["Cost"][()] > 0.1

    live = pairing("status", f"http://{targets['lockstep']}")
    assert live.code == 11 and "Running" in live.stdout
    cluster.processes["drift"].terminate()
    assert (
        cluster.finish("drift").code == 11
        and 'pairing_running{pair="drift"} 0.0' in (tmp_path / "drift.prom").read_text()
    )
