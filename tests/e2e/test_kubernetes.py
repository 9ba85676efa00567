"""The chart against a real API server. It has no kubelet, so no pod runs."""

import json
import ssl
import subprocess
import urllib.request
from contextlib import suppress

import pytest

from pairing.cli.main import build_app
from tests.support.commands import free_address, wait_until
from tests.support.programs import ROOT, program


@pytest.fixture
def api(tmp_path, monkeypatch):
    store, peers, address = (free_address() for _ in range(3))
    subprocess.run([program("openssl"), "genrsa", "-out", tmp_path / "key", "2048"], check=True, capture_output=True)
    (tmp_path / "tokens").write_text("secret,admin,1,system:masters\n")
    etcd = [program("etcd"), f"--listen-client-urls=http://{store}", f"--advertise-client-urls=http://{store}"]
    etcd += [f"--listen-peer-urls=http://{peers}", "--data-dir=etcd"]
    server = [
        program("kube-apiserver"),
        f"--etcd-servers=http://{store}",
        "--cert-dir=certificates",
        "--token-auth-file=tokens",
    ]
    server += [
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        f"--secure-port={address.rpartition(':')[2]}",
    ]
    server += [
        "--service-account-key-file=key",
        "--service-account-signing-key-file=key",
        "--service-account-issuer=test",
    ]
    server += ["--service-cluster-ip-range=10.0.0.0/24", "--endpoint-reconciler-type=none"]
    authority = tmp_path / "certificates/apiserver.crt"
    for name, value in {"APISERVER": f"https://{address}", "TOKEN": "secret", "CAFILE": str(authority)}.items():
        monkeypatch.setenv(f"HELM_KUBE{name}", value)
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "none"))

    def call(path, body=None):
        headers = {"Authorization": "Bearer secret", "Content-Type": "application/json"}
        request = urllib.request.Request(f"https://{address}{path}", body and json.dumps(body).encode(), headers)
        return json.load(urllib.request.urlopen(request, context=ssl.create_default_context(cafile=authority)))

    def is_up():
        with suppress(OSError):
            return call("/api/v1/namespaces/default")

    with (tmp_path / "log").open("w") as log:
        daemons = [subprocess.Popen(line, cwd=tmp_path, stdout=log, stderr=log) for line in (etcd, server)]
    try:
        wait_until(is_up)
        yield call
    finally:
        for daemon in daemons:
            daemon.kill(), daemon.wait()


def test_a_sweep_installs_from_a_list_or_a_selector_and_a_pair_still_does(api):
    for name, model in {"n1": "h100", "n2.rack": "h100", "n3": "a100", "n4": "h100"}.items():
        api("/api/v1/nodes", {"metadata": {"name": name, "labels": {"gpu": model}}})

    def install(release, values):
        line = [program("helm"), "install", release, ROOT / "deploy/helm/pairing", "--set", f"image=pairing:1,{values}"]
        if (done := subprocess.run(line, capture_output=True, text=True)).returncode:
            return done.stderr
        jobs = [each for each in api("/apis/batch/v1/jobs")["items"] if each["metadata"]["name"].startswith(release)]
        found = []
        for pod in (job["spec"]["template"]["spec"] for job in jobs):
            command, bound, _ = build_app().parse_args(pod["containers"][0]["args"], exit_on_error=False)
            found.append(
                (
                    command.__name__,
                    *(bound.arguments[name] for name in ("nodes", "role", "host") if name in bound.arguments),
                )
            )
            assert repr(bound.arguments.get("host", "n1")) in str(pod["affinity"])
        return found

    assert install("listed", "nodes={n1,n3}") == [("sweep", "n1,n3"), ("worker", "n1"), ("worker", "n3")]
    assert install("selected", "selector.gpu=h100") == [
        ("sweep", "n1,n2.rack,n4"),
        *(("worker", n) for n in ("n1", "n2.rack", "n4")),
    ]
    assert install("pair", "reference=n1,suspect=n3") == [
        ("coordinator",),
        ("worker", "reference", "n1"),
        ("worker", "suspect", "n3"),
    ]
    assert "needs two nodes or more, and has 1" in install("lonely", "selector.gpu=a100")
