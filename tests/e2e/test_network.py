import os
import subprocess
import time

import pytest

from tests.support.commands import QUICK, free_address, inject, steps_stored
from tests.support.programs import as_root, program
from tests.support.proxy import Proxy


def test_a_dropped_link_and_damaged_bytes_lose_nothing_and_count_nothing_twice(cluster):
    damaged = []

    def damage_one_tensor(data):
        if len(data) < 10_000 or damaged:
            return data
        damaged.append(len(data))
        return data[:5001] + bytes([data[5001] ^ 1]) + data[5002:]

    proxy, faults = Proxy(cluster.address, downstream=damage_one_tensor), inject("site=head.weight,phase=gradient")
    no_way_out = dict.fromkeys(("http_proxy", "https_proxy", "grpc_proxy"), f"http://{free_address()}")
    cluster.coordinator(*QUICK, "--steps", "40", *faults), cluster.worker("reference", env=no_way_out)
    cluster.worker("suspect", address=proxy.address)
    for step, seconds in ((3, 3), (12, 0), (20, 0.5)):
        cluster.wait_for_step(step)
        proxy.drop(seconds)
    run = cluster.finish()
    assert damaged and (run.code, run.result["mismatched"]) == (11, {"tensors": 40, "elements": 40})
    assert run.result["compared"]["tensors"] == 39 + 40 * 225 and len(run.digests - {None}) == 1


@pytest.fixture
def far_host():
    """A network namespace on a link of its own: the command prefix that runs there, and our address on it."""
    ip, name, net = program("ip"), f"pair{os.getpid()}", f"10.213.{os.getpid() % 250}"
    as_root(ip, "netns", "add", name, why="make a network namespace")
    try:
        as_root(ip, "link", "add", name, "type", "veth", "peer", "name", "eth0", "netns", name, why="make a link")
        for line in (
            *(f"addr add {net}.1/30 dev {name}", f"link set {name} up", f"-n {name} addr add {net}.2/30 dev eth0"),
            *(f"-n {name} link set eth0 up", f"-n {name} link set lo up"),
        ):
            subprocess.run([ip, *line.split()], check=True)
        yield (ip, "netns", "exec", name), f"{net}.1"
    finally:
        subprocess.run([ip, "link", "delete", name], capture_output=True)
        subprocess.run([ip, "netns", "delete", name])


@pytest.mark.extended
def test_a_short_partition_is_outlasted_and_a_long_one_is_named(cluster, far_host):
    (there, here), nft, token = far_host, program("nft"), {"PAIRING_TOKEN": "a long secret"}
    rules = "add table inet cut; add chain inet cut in { type filter hook input priority 0; policy drop; }; "
    rules += "add chain inet cut out { type filter hook output priority 0; policy drop; }"
    cluster.address = f"{here}:7411"
    cluster.coordinator(*QUICK, "--duration", "10m", "--timeout", "10s", env=token)
    cluster.worker("reference", env=token), cluster.worker("suspect", env=token, prefix=there)
    cluster.wait_for_step(2)
    as_root(*there, nft, rules, why="filter packets")
    time.sleep(2)
    as_root(*there, nft, "flush ruleset", why="filter packets")
    cluster.wait_for_step(steps_stored(cluster.out) + 5)
    as_root(*there, nft, rules, why="filter packets")
    run = cluster.finish()
    assert run.code == 13 and "suspect (rank 0" in run.result["reason"] and "its last probe was step" in run.stdout
    cluster.assert_all_end()


@pytest.mark.parametrize("backend", ["c10d", pytest.param("static", marks=pytest.mark.extended)])
def test_a_side_spans_two_hosts_over_ipv6_and_the_culprit_names_the_right_one(cluster, backend):
    try:
        cluster.address = free_address("::1")
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    cluster.coordinator(*QUICK, "--tp", "2", "--steps", "2", *inject("site=head,step=2,rank=1"))
    cluster.worker("reference")
    meeting = ("--nnodes", "2", "--rdzv-endpoint", free_address(), "--rdzv-backend", backend)
    for host, place in (("second", ("--node-rank", "1")), ("first", ("--node-rank", "0"))):
        cluster.worker("suspect", *meeting, *place, "--host", host, name=host, env={"GLOO_SOCKET_IFNAME": "lo"})
    run = cluster.finish()
    assert (run.code, run.result["culprit"]["host"], run.result["workers"]["suspect"]["host"]) == (
        11,
        "second",
        "first, second",
    )
