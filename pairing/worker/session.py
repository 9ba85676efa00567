"""One rank's part in a run: its handshake, its taps, and its report on each stage of each step."""

import os
import time
from collections.abc import Callable
from dataclasses import asdict
from queue import SimpleQueue

from torch import Tensor

from pairing.compare.streams import Ending, StreamWriter
from pairing.hardware.environment import Machine
from pairing.hardware.health import read_health
from pairing.probe.digest import algorithm
from pairing.probe.keys import ProbeKey, Role
from pairing.probe.tap import Tap
from pairing.protocol import pairing_pb2 as pb
from pairing.protocol.wire import PROTOCOL
from pairing.worker.exchange import Exchange
from pairing.worker.link import Link
from pairing.worker.plan import Plan
from pairing.worker.policies import Policy, Recording, Reference, Suspect, Unwatched


class _Progress(Tap):
    """Lets the coordinator tell a slow rank from a stuck one."""

    def __init__(self, link: Link) -> None:
        self._link = link

    def __call__(self, key: ProbeKey, tensor: Tensor) -> Tensor:
        self._link.progress += 1
        self._link.position = key
        return tensor


class Session:
    policy: Policy
    inspect: Callable[[pb.Decision], pb.Inspected]
    """Set by the workload. It answers the coordinator's question after a mismatch."""

    def __init__(self, plan: Plan, rank: int, *, tensors_change: bool = False) -> None:
        self.plan, self.rank = plan, rank
        self._decisions: SimpleQueue[pb.Decision | Callable[[], None]] = SimpleQueue()
        """With work that only the main thread may do, as it waits for one."""
        hello = pb.Hello(protocol=PROTOCOL, role=plan.role, worker=plan.worker, rank=rank)
        self._link = Link(plan.endpoint, hello, plan.timeouts, self._deliver)
        self.send = self._link.send
        self.exchange = Exchange(
            lambda message: self.send(pb.Message(relay=message.SerializeToString())),
            plan.job.window_mib << 20,
            self._decisions.put,
        )
        self.progress = _Progress(self._link)
        self._tensors_change = tensors_change
        self._link.start()

    def handshake(self, num_ranks: int, machine: Machine, identity: dict[str, str], num_layers: int = 0) -> None:
        identity = identity | {"digest algorithm": algorithm(machine.device.kind), "ranks": str(num_ranks)}
        self.policy = self._choose_policy(machine, identity)
        self._device = machine.device
        self.send_health()
        self.ask(
            pb.Message(ready=pb.Ready(num_ranks=num_ranks, num_layers=num_layers, identity=identity, **asdict(machine)))
        )
        self._step_started = time.perf_counter()

    def _choose_policy(self, machine: Machine, identity: dict[str, str]) -> Policy:
        plan, mode, change = self.plan, self.plan.job.mode, self._tensors_change
        if plan.role is Role.SUSPECT:
            return Suspect(mode, self.exchange.subscriber, self.send, tensors_change=change)
        if plan.paired:
            return Reference(mode, self.exchange.publisher, tensors_change=change)
        if plan.record:
            return Recording(mode, StreamWriter(plan.record, self.rank, asdict(machine) | {"identity": identity}))
        return Policy(mode) if machine.device.kind == "xla" else Unwatched(mode)

    def send_health(self) -> None:
        if counters := read_health(self._device):
            self.send(pb.Message(health=pb.Health(counters=counters)))

    def end_compute(
        self, step: int, loss: float | None, gradient_square: float, final: bool = False, skipped: bool = False
    ) -> pb.Decision:
        report = pb.Report(step=step, loss=loss, gradient_square=gradient_square, final=final, skipped=skipped)
        self.policy.end_stage(report)
        return self.ask(pb.Message(report=report))

    def end_update(self, step: int, checkpoint: int | None = None, ended_at: float | None = None) -> None:
        """`ended_at` is by `time.perf_counter`, for a step that is reported late."""
        report = pb.Report(step=step, stage=pb.Report.UPDATE, checkpoint=checkpoint)
        self.policy.end_stage(report)
        now, subscriber = ended_at or time.perf_counter(), self.exchange.subscriber
        report.seconds, self._step_started = now - self._step_started, now
        report.waiting_seconds, subscriber.waiting_seconds = subscriber.waiting_seconds, 0.0
        self.send(pb.Message(report=report))

    def finish(self, digest: int) -> None:
        """Returns once every rank of both sides is done, so nothing more will be fetched from this one."""
        if isinstance(self.policy, Recording):
            self.policy.writer.close(Ending(final_digest=digest))
        self.send_health()
        self.ask(pb.Message(finish=pb.Finish(digest=digest)))
        self._link.close()

    def ask(self, message: pb.Message) -> pb.Decision:
        self.send(message)
        while not isinstance(arrived := self.exchange.subscriber.wait_for(self._decisions), pb.Decision):
            arrived()
        if arrived.action == pb.Decision.INSPECT:
            return self.ask(pb.Message(inspected=self.inspect(arrived)))
        self.policy.decision = arrived
        return arrived

    def _deliver(self, message: pb.Message) -> None:
        match message.WhichOneof("body"):
            case "relay":
                self.exchange.deliver(pb.PeerMessage.FromString(message.relay))
            case "decision":
                self._decisions.put(message.decision)
            case "end":
                # The main thread may be inside a collective that will never return.
                os._exit(message.end.exit_code)
