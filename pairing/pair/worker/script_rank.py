"""One rank of a user's script in a paired run: its probes go through the same session and policies."""

import sys
import threading
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pairing.attribution.tester import Logged, OperatorTester
from pairing.compare.streams import Ending
from pairing.config.comparison import Mode
from pairing.hardware.environment import Machine, identify
from pairing.hardware.gpus import gpu_module, is_gpu
from pairing.pair.protocol import pairing_pb2 as pb
from pairing.pair.protocol.wire import announce, ordinals_on
from pairing.pair.worker.link import PLAN_FILE, Plan
from pairing.pair.worker.policies import Policy, policy_for_a_script
from pairing.pair.worker.session import MakeSide, Session
from pairing.probe.keys import Phase, ProbeKey, Role
from pairing.probe.prober import Prober
from pairing.script.launch.instruments import OPTIONS_VARIABLE
from pairing.script.probes.sink import Peer, Sink
from pairing.script.probes.software import loaded_software
from pairing.script.script_workload import Provenance

_SITES_LISTED = 40


class ScriptSession:
    def __init__(self, plan: Plan, sink: Sink, make_side: MakeSide | None = None) -> None:
        self._plan, self._sink, self._refuse = plan, sink, sink.options.scratch.refuse
        if sink.stream.id.process:
            self._refuse(f"two processes of the command are both rank {sink.rank}; pair one training job at a time")
        self._session = Session(plan, sink.rank, policy_for_a_script(plan.job), sink.stream, sink.digests, make_side)
        self.prober = self._session.prober
        self._session.inspect = self._provenance
        self._session.handshake(*self._introduction())
        self._step, self._gradient_norms = 0, list[Callable[[], float]]()
        self._measures_gradients = plan.job.mode is Mode.PARAM_SYNC and plan.role is Role.REFERENCE
        self._sites: dict[str, None] = {}
        self._device_kinds: set[str] = set()
        self._is_over = False

    def on_probe(self, key: ProbeKey, tensor: Tensor) -> None:
        self._sites[key.site] = None
        self._device_kinds.add(tensor.device.type)
        self._session.progress(key, tensor)
        if key.phase is Phase.REDUCED and self._measures_gradients and tensor.is_floating_point():
            norm = torch.linalg.vector_norm(tensor, dtype=torch.float64)
            self._gradient_norms.append(self._sink.digests.number(norm))

    def on_new_device(self) -> None:
        self._session.introduce(*self._introduction())

    def _introduction(self) -> tuple[int, Machine, dict[str, str]]:
        sink = self._sink
        machine = replace(sink.machine, environment=sink.machine.environment | {"command": self._plan.command_label})
        return sink.world, machine, sink.identity | {"ranks": str(sink.world)}

    def end_compute(self, step: int, loss: float | None, *, final: bool = False) -> bool:
        if (wanted := self._plan.job.device) not in ("auto", *self._device_kinds):
            used = " and ".join(sorted(self._device_kinds))
            self._refuse(f"the command computes on {used}, not on {wanted}; to test that, pass --device {used}")
        square, self._gradient_norms = sum(read() * read() for read in self._gradient_norms), []
        decision = self._session.end_compute(pb.Report(step=step, loss=loss, gradient_square=square, final=final))
        self._is_over = final or decision.action == pb.Decision.STOP
        return self._is_over

    def end_update(self, step: int) -> bool:
        self._step = step
        self._session.end_update(step)
        self._is_over = self._session.decision.last
        return self._is_over

    def close(self, ending: Ending, unfinished_loss: float | None) -> None:
        if ending.error or ending.signal:  # The worker reports those.
            return
        if not self._is_over:
            self.end_compute(self._step + 1, unfinished_loss, final=True)
        was_stopped = self._session.decision.action == pb.Decision.STOP
        self._session.finish(ending.final_digest or 0)
        if not was_stopped and (idle := self._sink.idle_faults()):
            sites = ", ".join(list(self._sites)[-_SITES_LISTED:])
            ranks = f"the ranks are 0 to {self._sink.world - 1}"
            self._refuse(f"--inject {idle[0]} met no probe in {self._step} steps; {ranks}; sites include {sites}")

    def _provenance(self, order: pb.Decision) -> pb.Inspected:
        """A rank with no mismatch answers too, since what it sent may have caused another's."""
        log, ordinal = self._sink.provenance, ordinals_on(self._plan.role, order).get(self._sink.rank)
        assert log
        facts: dict[str, Any] = {"operators": log.lineage.digest_at(order.step, ordinal)}
        if ordinal is not None and (found := log.at(order.step, ordinal)):
            imported_since = dict(loaded_software().items() - self._sink.machine.software.items())
            operands = imported_since | {kind: f"{each:x}" for kind, each in found.operands.items()}
            facts |= found._asdict() | {"operands": operands, "device": asdict(identify(found.device))}
        if ordinal is None or "operands" in facts:
            self._session.send(announce(Provenance(role=self._plan.role, rank=self._sink.rank, **facts)))
        return pb.Inspected()


class LoggedRerun:
    """A rank of the rerun that keeps a block's inputs. After its last step it stays, and answers requests."""

    def __init__(self, plan: Plan, sink: Sink) -> None:
        assert sink.trace
        self._sink, self._trace, self._is_over = sink, sink.trace, threading.Event()
        self._session, self.prober = Session(plan, sink.rank, Policy()), Prober(lambda _: None, (), sink.digests)
        unhooked = ("env", "-u", OPTIONS_VARIABLE, sys.executable)
        self._session.tester = OperatorTester(sink.device, self._capture, unhooked)
        # A thread of its own has none of the script's autocast and modes. It could not start once Python is exiting.
        self._thread = threading.Thread(target=self._answer_requests, daemon=True)
        self._thread.start()

    def on_probe(self, key: ProbeKey, tensor: Tensor) -> None:
        self._session.progress(key, tensor)

    def on_new_device(self) -> None:
        pass

    def end_compute(self, step: int, loss: float | None) -> bool:
        return False

    def end_update(self, step: int) -> bool:
        return step == self._sink.options.limit.step

    def close(self, ending: Ending, unfinished_loss: float | None) -> None:
        self._is_over.set()
        self._thread.join()

    def _answer_requests(self) -> None:
        self._is_over.wait()
        self._session.await_decision()

    def _capture(self, _request: object) -> Logged:
        """A tensor on the CPU may still have come from the rank's GPU."""
        trace = self._trace
        device = trace.target_device if trace.target and is_gpu(trace.target.device) else self._sink.device
        if is_gpu(device.type):
            gpu_module().set_device(device)
        return Logged(trace, trace.target, trace.target_digest, device=device)


def join_the_pair(sink: Sink, plan: Plan | None = None, make_side: MakeSide | None = None) -> Peer:
    plan = plan or Plan.model_validate_json(Path(sink.options.scratch.folder, PLAN_FILE).read_bytes())
    return ScriptSession(plan, sink, make_side) if sink.options.joins_a_pair else LoggedRerun(plan, sink)
