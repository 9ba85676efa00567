import subprocess
import urllib.request
from urllib.error import HTTPError

import grpc
import pytest

from pairing.pair.protocol import pairing_pb2 as pb
from pairing.pair.protocol.wire import PROTOCOL
from tests.support.commands import QUICK, free_address, pairing, steps_stored, wait_until
from tests.support.programs import program
from tests.support.scripts import written_script

TOKEN = "correct horse battery"


def certify(folder, name, *signing):
    files = ["-keyout", folder / f"{name}.key", "-out", folder / f"{name}.pem", "-subj", f"/CN={name}"]
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([program("openssl"), "req", "-x509", *key, *files, *signing], check=True, capture_output=True)
    return folder / f"{name}.pem", folder / f"{name}.key"


def test_each_bad_caller_is_refused_by_name_and_the_job_goes_on(cluster, tmp_path):
    authority, authority_key = certify(tmp_path, "authority")
    certificate, key = certify(tmp_path, "node", "-CA", authority, "-CAkey", authority_key)
    (tmp_path / "token").write_text(f"{TOKEN}\r\n")
    tls, http = ("--tls-ca", authority, "--tls-cert", certificate, "--tls-key", key), free_address()
    secure = (*tls, "--token-file", tmp_path / "token")
    cluster.coordinator(*QUICK, "--duration", "10m", *secure, "--http", http, "--http-token")
    cluster.worker("reference", *secure), cluster.worker("suspect", *tls, env={"PAIRING_TOKEN": TOKEN})
    cluster.wait_for_step(1)

    def refusal(raw, token=TOKEN, files=(authority, key, certificate)):
        credentials = grpc.ssl_channel_credentials(*(path.read_bytes() for path in files))
        with grpc.secure_channel(cluster.address, credentials) as channel, pytest.raises(grpc.RpcError) as caught:
            call = channel.stream_stream("/pairing.v1.Coordinator/Session")
            list(call(iter([raw]), metadata=[("pairing-token-bin", token.encode())], timeout=30))
        return f"{caught.value.code().name}: {caught.value.details()}"

    def hello(**fields):
        return pb.Frame(
            hello=pb.Hello(**{"protocol": PROTOCOL, "role": "suspect", "worker": "x"} | fields)
        ).SerializeToString()

    assert "wrong or missing token" in refusal(hello(), token="guess")
    assert "UNAVAILABLE" in refusal(hello(), files=[authority])
    assert "protocol version 1" in refusal(hello(protocol=1))
    assert "worker has not joined" in refusal(hello(rank=0))
    assert "malformed message" in refusal(b"\xff" * 9)
    assert "RESOURCE_EXHAUSTED" in refusal(bytes(5 << 20))
    second = pairing("worker", "--role", "suspect", "--coordinator", cluster.address, *secure)
    assert second.code == 2 and "the role suspect is taken" in second.stderr

    with pytest.raises(HTTPError, match="401"):
        urllib.request.urlopen(f"http://{http}/metrics")
    with pytest.raises(HTTPError, match="405"):
        urllib.request.urlopen(urllib.request.Request(f"http://{http}/view", b"", {"Authorization": f"Bearer {TOKEN}"}))
    cluster.wait_for_step(steps_stored(cluster.out) + 2)
    assert "The run is not over" in pairing("status", f"http://{http}", env={"PAIRING_TOKEN": TOKEN}).stdout

    assert not any(TOKEN in " ".join(process.cmdline()) for process in cluster.everyone())
    cluster.processes["coordinator"].terminate()
    assert cluster.finish().code == 13
    assert [path.name for path in tmp_path.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()] == [
        "token"
    ]


def fetch(address, route, token=None):
    request = urllib.request.Request(
        f"http://{address}{route}", headers={"Authorization": f"Bearer {token}"} if token else {}
    )
    try:
        with urllib.request.urlopen(request) as response:
            return response.status, response.read().decode()
    except HTTPError as error:
        return error.code, ""


@pytest.mark.parametrize(("host", "without_token"), [("0.0.0.0", 401), ("127.0.0.1", 200)])
def test_a_failed_scripts_output_is_served_only_with_the_token(cluster, tmp_path, host, without_token):
    port, token = free_address(host).rpartition(":")[2], {"PAIRING_TOKEN": TOKEN}
    command = (*written_script(tmp_path, "print('PRIVATE'); raise KeyError('PRIVATE')"), "--key", "ARGUED")
    cluster.start("run", "run", "--out", cluster.out, "--http", f"{host}:{port}", "--linger", "5m", *command, env=token)
    wait_until((cluster.out / "result.json").exists)
    address = f"127.0.0.1:{port}"
    assert [fetch(address, route)[0] for route in ("/metrics", "/healthz")] == [200, 200]
    for route in ("/", "/view", "/status"):
        (status, public), (_, private) = fetch(address, route), fetch(address, route, TOKEN)
        assert status == without_token and "PRIVATE" not in public and "ARGUED" not in public + private
        assert route == "/" or "PRIVATE" in private
