"""One coordinator under many synthetic ranks."""

import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count, product
from queue import SimpleQueue

import psutil

from pairing.hardware.inventory import Device
from pairing.pair.protocol import pairing_pb2 as pb
from pairing.pair.protocol.wire import PROTOCOL, announce
from pairing.pair.worker.link import Endpoint, Link, Timeouts
from pairing.probe.keys import Phase, Role
from pairing.store.handshake import Joined
from scripts.benchmarks.runs import Ratio, Settings
from scripts.benchmarks.turns import PAIRING
from tests.support.commands import free_address

NUM_RANKS, NUM_PROBES, NUM_BATCHES = 64, 1000, 10


@contextmanager
def _coordinator(*job: str) -> Iterator[tuple[psutil.Popen, str]]:
    with tempfile.TemporaryDirectory() as out:
        address, quiet = free_address(), {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with psutil.Popen([*PAIRING, "coordinator", "--listen", address, "--out", out, *job], **quiet) as process:
            yield process, address
            process.terminate()


def _join(address: str, role: Role, rank: int | None) -> tuple[Link, SimpleQueue[pb.Message]]:
    inbox: SimpleQueue[pb.Message] = SimpleQueue()
    link = Link(
        Endpoint(address), pb.Hello(protocol=PROTOCOL, role=role, worker=role, rank=rank), Timeouts(60, 60), inbox.put
    )
    link.start()
    return link, inbox


def _rank(address: str, role: Role, rank: int) -> None:
    """Sends what a healthy rank sends, as fast as the coordinator answers."""
    link, inbox = _join(address, role, rank)
    size = NUM_PROBES // NUM_BATCHES
    digests = pb.PeerMessage(digests={"ids": range(size), "values": range(size)}).SerializeToString()
    tallies = (
        [{"phase": phase, "kind": "mlp", "tensors": 72, "rank": rank} for phase in Phase]
        if role is Role.SUSPECT
        else []
    )
    device = Device(kind="synthetic", id=str(rank))
    link.send(announce(Joined(role=role, rank=rank, num_ranks=NUM_RANKS, host=role, device=device)))
    inbox.get()
    for step in count(1):
        for _ in range(NUM_BATCHES):
            link.send(pb.Message(relay=digests)) if role is Role.REFERENCE else inbox.get()
        link.send(pb.Message(report={"step": step, "compared": tallies, "loss": 1.0}))
        is_last = inbox.get().decision.last
        link.send(pb.Message(report={"step": step, "stage": "UPDATE", "compared": tallies}))
        if is_last:
            break
    link.close()


def _serve(num_steps: int) -> tuple[float, float, int]:
    """Seconds in all, the coordinator's own CPU seconds, and its resident bytes at the end."""
    with _coordinator("--steps", str(num_steps), "--dp", str(NUM_RANKS)) as (process, address):
        workers = [_join(address, role, None) for role in Role]
        for _, inbox in workers:
            inbox.get()
        started, cpu = time.perf_counter(), sum(process.cpu_times()[:2])
        with ThreadPoolExecutor(2 * NUM_RANKS) as pool:
            list(pool.map(lambda who: _rank(address, *who), product(Role, range(NUM_RANKS))))
        return time.perf_counter() - started, sum(process.cpu_times()[:2]) - cpu, process.memory_info().rss


def many_ranks(_settings: Settings) -> Iterator[Ratio]:
    (short, _, short_memory), (long, cpu, long_memory) = _serve(10), _serve(100)
    yield "a step of 64 synthetic ranks a side × 1,000 probes ÷ one second", "≤ 1", [long / 100]
    yield "the coordinator's CPU time for that step ÷ one second", "report", [cpu / 100]
    yield "its memory after 100 steps ÷ after 10", "about 1", [long_memory / short_memory]
    yield "the time of 100 steps ÷ that of 10", "≤ 10", [long / short]
