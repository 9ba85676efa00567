"""A port that is chosen now must still be free when a process starts to listen on it, seconds later."""

import socket
import sys
from pathlib import Path

import pytest

from pairing.config.network import Address
from pairing.errors import UsageError
from pairing.script.launch import runner as launcher
from pairing.script.launch.instruments import LaunchOptions
from tests.support.commands import free_address


def port_of_a_launch(folder):
    script = "import socket; socket.socket().bind(('', {port})); print({port})"
    with (folder / "log").open("wb") as log:
        runner = launcher.CommandRunner([sys.executable, "-I", "-c", script], folder)
        return int(runner.run(LaunchOptions(), {}, log, None).output)


def test_a_script_gets_a_port_that_it_can_bind_and_that_is_not_ephemeral(tmp_path):
    first_ephemeral = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
    if first_ephemeral < 32768:
        pytest.skip("this machine has more ephemeral ports than Linux has by default")
    assert 1024 <= port_of_a_launch(tmp_path) < first_ephemeral


def test_a_script_never_gets_a_port_that_is_taken(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setattr(launcher, "_SCRIPT_PORTS", [taken.getsockname()[1]] * 100)
        with pytest.raises(UsageError, match="found no free port"):
            port_of_a_launch(tmp_path)


def test_an_address_for_a_test_is_kept_for_the_server_that_names_it():
    ports = {Address.parse(free_address(), "").port for _ in range(20)}
    for _ in range(10_000):
        with socket.create_server(("127.0.0.1", 0)) as other:
            assert other.getsockname()[1] not in ports
    socket.create_server(("127.0.0.1", ports.pop())).close()
