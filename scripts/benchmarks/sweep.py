"""What a sweep costs a healthy node, and one coordinator under many synthetic nodes."""

import asyncio
import re
import shlex
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import grpc
import numpy as np
import psutil

from pairing.hardware.inventory import Device
from pairing.pair.protocol import pairing_pb2 as pb
from pairing.pair.protocol.wire import METHOD, PROTOCOL, SERVICE, Mailbox, announce
from pairing.probe.keys import Role
from pairing.store.handshake import Joined
from scripts.benchmarks.runs import Ratio, Settings
from scripts.benchmarks.turns import PAIRING, Contender, in_turns
from tests.support.commands import free_address

_ROUNDS_IN_A_FRAME = 10


class _Sweep(Contender):
    """A sweep stores no time for a step, so that is read off the file that one node's rank writes to."""

    def __init__(self, command: tuple[str, ...]) -> None:
        super().__init__(
            ["sh", "-c", f"mkdir {{out}} && TMPDIR={{out}} exec {shlex.join(command)}/run"], swaps_cores=False
        )
        self._ends: dict[int, float] = {}

    def steps(self, folder: Path) -> list[dict]:
        for path in sorted(folder.glob("*/rounds"))[:1]:
            self._ends[len(re.sub(r"\d.*\n", "", path.read_text().partition("\n")[2]))] = path.stat().st_mtime
        return [{"time": end} for num_steps, end in self._ends.items() if num_steps]

    def take_turn(self) -> None:
        super().take_turn()
        self.steps(self.folders[0])


def healthy_node(settings: Settings) -> Iterator[Ratio]:
    job = "--model", "small", "--seq-len", "256", "--duration", "1h", "--round-type", "float32"
    contenders = {
        "sweep": _Sweep((*PAIRING, "sweep", *job, "--out", "{out}")),
        "rounds": Contender(*[settings.small("train", "--round-type", "float32")] * 2, swaps_cores=False),
        "plain": Contender(*[settings.small("train")] * 2, swaps_cores=False),
    }
    with in_turns(contenders, settings.rounds) as seconds:
        step = seconds["sweep"]
        yield "a healthy node's step in a sweep ÷ the same rounds unpaired", "≤ 1.03", step / seconds["rounds"]
        yield "the same ÷ an unpaired job with no rounds", "report", step / seconds["plain"]


async def _run_nodes(address: str, num_nodes: int, num_rounds: int) -> None:
    """All keep the same pace, each on a connection of its own."""
    together = asyncio.Barrier(num_nodes)

    async def node(number: int) -> None:
        async with grpc.aio.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
            session = channel.stream_stream(f"/{SERVICE}/{METHOD}", pb.Frame.SerializeToString, pb.Frame.FromString)
            call, mailbox, host = session(wait_for_ready=True), Mailbox(), f"node-{number}"

            async def send(*messages: pb.Message) -> None:
                for message in messages:
                    mailbox.post(message)
                await call.write(mailbox.next_frame())

            await call.write(
                pb.Frame(hello=pb.Hello(protocol=PROTOCOL, worker=host, host=host, workload="built-in", cores=1))
            )
            device = Device(kind="synthetic", id=host)
            await send(announce(Joined(role=Role.SUSPECT, rank=0, num_ranks=1, host=host, device=device)))
            for first in range(0, num_rounds, _ROUNDS_IN_A_FRAME):
                await together.wait()
                await send(*(pb.Message(round=first + each) for each in range(_ROUNDS_IN_A_FRAME)))
            await send(pb.Message(exit=pb.Exit()))
            async for frame in call:
                if any(message.HasField("end") for message in mailbox.open(frame)):
                    return

    await asyncio.gather(*map(node, range(num_nodes)))


def _serve(num_nodes: int, num_rounds: int) -> tuple[float, int]:
    """The coordinator's CPU seconds and resident bytes, beyond those of its start."""
    with tempfile.TemporaryDirectory() as out:
        address, pipes = free_address(), {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        job = "--nodes", str(num_nodes), "--rounds", str(num_rounds), "--linger", "1m"
        with psutil.Popen([*PAIRING, "sweep", "--listen", address, "--out", out, *job], **pipes) as process:
            process.stderr.readline()
            seconds, resident = sum(process.cpu_times()[:2]), process.memory_info().rss
            asyncio.run(_run_nodes(address, num_nodes, num_rounds))
            time.sleep(0.5)
            used = sum(process.cpu_times()[:2]) - seconds, process.memory_info().rss - resident
            process.terminate()
            if process.wait():
                raise SystemExit(f"the synthetic sweep ended with {process.returncode}")
            return used


def many_nodes(settings: Settings) -> Iterator[Ratio]:
    sizes = (256, 100), (1024, 100), (1024, 1000)
    used = np.array([[_serve(*size) for size in sizes] for _ in range(settings.rounds)])
    (few_time, few_memory), (seconds, memory), (long_time, long_memory) = used.transpose(1, 2, 0)
    yield "a sweep's coordinator: CPU time for 1,024 synthetic nodes ÷ 256", "≤ 4", seconds / few_time
    yield "the same: memory", "≤ 4", memory / few_memory
    yield "its CPU time for each round of 1,024 nodes, in 1,000 rounds ÷ in 100", "≤ 1", long_time / 10 / seconds
    yield "its memory after 1,000 rounds ÷ after 100", "about 1", long_memory / memory
    yield "its CPU time for 1,000 rounds of 1,024 nodes ÷ one second", "report", long_time
