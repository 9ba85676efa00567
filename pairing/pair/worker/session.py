"""One rank's part in a run: its handshake, its taps, and its report on each stage of each step."""

import os
import threading
import time
from collections.abc import Callable
from dataclasses import asdict
from queue import SimpleQueue
from typing import Any

from torch import Tensor

from pairing.attribution.requests import Parcel
from pairing.attribution.self_check import STEPS_OF_EVERY_TYPE, SelfCheck
from pairing.attribution.tester import OperatorTester
from pairing.compare.alignment import checksum_of
from pairing.compare.streams import StreamWriter
from pairing.hardware.environment import Machine
from pairing.hardware.health import read_health
from pairing.pair.protocol import pairing_pb2 as pb
from pairing.pair.protocol.wire import PROTOCOL, Assembler, announce, in_parts
from pairing.pair.worker.exchange import Exchange
from pairing.pair.worker.link import Link, Plan
from pairing.pair.worker.policies import Policy, Reference, Side, Suspect
from pairing.probe.digest import Digests
from pairing.probe.keys import Probe, ProbeKey, Role
from pairing.probe.prober import Prober, ProbeSink
from pairing.probe.tap import Tap, Tensors
from pairing.store.events import Health
from pairing.store.handshake import Joined

MakeSide = Callable[["Session", Policy, ProbeSink, Digests], Side]
"""For a mode that has a side of its own."""


class _Progress(Tap):
    """Lets the coordinator tell a slow rank from a stuck one."""

    def __init__(self, link: Link) -> None:
        self._link = link

    def __call__(self, key: ProbeKey, tensor: Tensor) -> Tensor:
        self._link.progress += 1
        self._link.position = key
        return tensor

    def together(self, tensors: Tensors) -> Tensors:
        self._link.progress += len(tensors)
        self._link.position = next(reversed(tensors))
        return tensors

    def tick(self) -> None:
        """For long work between two probes."""
        self._link.progress += 1


class Session:
    inspect: Callable[[pb.Decision], pb.Inspected]
    """Set by the workload. It answers the coordinator's question after a mismatch."""
    tester: OperatorTester
    """Likewise, for the requests of attribution."""

    def __init__(
        self,
        plan: Plan,
        rank: int,
        policy: Policy,
        stream: StreamWriter | None = None,
        digests: Digests | None = None,
        make_side: MakeSide | None = None,
    ) -> None:
        self.plan, self.rank, self.decision = plan, rank, pb.Decision()
        self.probes: list[Probe] = []
        """This side's own, of the step so far, from before any overwrite."""
        self.stream, self._stage_start = stream, 0
        self._inbox: SimpleQueue[pb.Decision | Parcel | Callable[[], None]] = SimpleQueue()
        """With work that only the main thread may do, as it waits for a decision."""
        self._assembler, self._step_started = Assembler(), 0.0
        self._self_check: SelfCheck | None = None
        hello = pb.Hello(protocol=PROTOCOL, role=plan.role, worker=plan.worker, rank=rank)
        self._link = plan.connect(hello, self._deliver)
        self.send, self.progress = self._link.send, _Progress(self._link)
        self.exchange = Exchange(self._relay, plan.job.window_mib << 20, rank, self._inbox.put)
        digests = digests or Digests()
        self.side: Side | None = None
        if make_side:
            self.side = make_side(self, policy, self._keep, digests)
        elif plan.role is Role.SUSPECT:
            self.side = Suspect(policy, self._keep, digests, self.exchange.subscriber, self.send)
        elif plan.paired:
            self.side = Reference(policy, self._keep, digests, self.exchange.publisher)
        self.prober = self.side or Prober(self._keep, policy.immediate, digests)
        self._link.start()

    def handshake(self, num_ranks: int, machine: Machine, identity: dict[str, str], num_layers: int = 0) -> None:
        self.introduce(num_ranks, machine, identity, num_layers)
        is_asked = self.await_decision().checks_kernels and self.plan.role is Role.SUSPECT
        if is_asked and threading.current_thread() is threading.main_thread():  # Overrides are the whole process's.
            self._self_check = SelfCheck.on(machine.device.kind, self.rank)
        self._step_started = time.perf_counter()

    def introduce(self, num_ranks: int, machine: Machine, identity: dict[str, str], num_layers: int = 0) -> None:
        """After the handshake, this corrects what the rank said there."""
        self._device = machine.device
        self.send_health()
        facts = asdict(machine) | {"identity": identity, "num_ranks": num_ranks, "num_layers": num_layers}
        self.send(announce(Joined(role=self.plan.role, rank=self.rank, workload=self.plan.workload, **facts)))

    def send_health(self) -> None:
        if counters := read_health(self._device):
            self.send(announce(Health(role=self.plan.role, rank=self.rank, counters=counters)))

    def end_compute(self, report: pb.Report) -> pb.Decision:
        self._end_stage(report)
        return self.ask(pb.Message(report=report))

    def end_update(self, step: int, checkpoint: int | None = None, ended_at: float | None = None) -> None:
        """`ended_at` is by `time.perf_counter`, for a step that is reported late."""
        self._end_stage(report := pb.Report(step=step, stage=pb.Report.UPDATE, checkpoint=checkpoint))
        if step >= self.plan.resume_step + (STEPS_OF_EVERY_TYPE if self.plan.job.has_rounds else 1):
            self._finish_self_check()
        self.probes, self._stage_start = [], 0
        now, subscriber = ended_at or time.perf_counter(), self.exchange.subscriber
        report.seconds, self._step_started = now - self._step_started, now
        report.waiting_seconds, subscriber.waiting_seconds = subscriber.waiting_seconds, 0.0
        self.send(pb.Message(report=report))

    def finish(self, digest: int) -> None:
        """Returns once every rank of both sides is done, so nothing more will be fetched from this one."""
        self._finish_self_check()
        self.send_health()
        self.ask(pb.Message(finish=digest))
        self._link.close()

    def ask(self, message: pb.Message) -> pb.Decision:
        self.send(message)
        return self.await_decision()

    def await_decision(self) -> pb.Decision:
        arrived = self._next(self.exchange.subscriber.wait_for)
        if self._self_check and (
            isinstance(arrived, Parcel) or arrived.action not in (pb.Decision.GO, pb.Decision.STOP)
        ):
            self._self_check.abandon()  # The sides differ, so the pair can see for itself.
            self._self_check = None
        if isinstance(arrived, Parcel):
            arrived = self._take_part_in_attribution(arrived)
        if arrived.action == pb.Decision.INSPECT:
            return self.ask(pb.Message(inspected=self.inspect(arrived)))
        self.decision = arrived
        if self.side:
            self.side.follow(arrived)
        return arrived

    def _next(self, wait_for: Callable[[SimpleQueue[Any]], Any]) -> pb.Decision | Parcel:
        while not isinstance(arrived := wait_for(self._inbox), pb.Decision | Parcel):
            arrived()
        return arrived

    def _take_part_in_attribution(self, arrived: pb.Decision | Parcel) -> pb.Decision:
        """Its time is no part of the step's."""
        began = time.perf_counter()
        while isinstance(arrived, Parcel):
            for message in in_parts(self.tester.answer(arrived)):
                self.send(message)
            arrived = self._next(SimpleQueue.get)
        self.tester.forget()
        self._step_started += time.perf_counter() - began
        return arrived

    def _finish_self_check(self) -> None:
        check, self._self_check = self._self_check, None
        for found in check.finish() if check else ():
            self.send(announce(found))

    def _relay(self, message: pb.PeerMessage) -> None:
        self.send(pb.Message(relay=message.SerializeToString()))

    def _keep(self, probes: list[Probe]) -> None:
        self.probes += probes
        if self.stream:
            self.stream.add(probes)

    def _end_stage(self, report: pb.Report) -> None:
        if self.side:
            self.side.end_stage(report)
            report.checksum, self._stage_start = checksum_of(self.probes[self._stage_start :]), len(self.probes)

    def _deliver(self, message: pb.Message) -> None:
        match message.WhichOneof("body"):
            case "relay":
                self.exchange.deliver(pb.PeerMessage.FromString(message.relay))
            case "decision":
                self._inbox.put(message.decision)
            case "part":
                if request := self._assembler.add(message.part):
                    self._inbox.put(request)
            case "end":
                # The main thread may be inside a collective that will never return.
                os._exit(message.end.exit_code)
