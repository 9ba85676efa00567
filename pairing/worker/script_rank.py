"""One rank of a user's script in a paired run: its probes go through the same session and policies."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from pairing.attach.leftovers import Leftovers
from pairing.attach.options import AttachOptions
from pairing.attach.process import leave_process, watch_process
from pairing.attach.signals import Signals
from pairing.attach.sink import Recorder
from pairing.attach.software import loaded_software
from pairing.attach.source import Source
from pairing.bootstrap import refuse
from pairing.compare.streams import Ending, StepEnd
from pairing.config.options import Mode
from pairing.probe.keys import Phase, ProbeKey
from pairing.protocol import pairing_pb2 as pb
from pairing.worker.plan import PLAN_FILE, Plan
from pairing.worker.session import Session

_SITES_LISTED = 40


class PairedSink:
    def __init__(self, options: AttachOptions, source: Source, device: torch.device, leftovers: Leftovers) -> None:
        self._options, self._source = options, source
        self._plan = Plan.model_validate_json(Path(options.folder, PLAN_FILE).read_bytes())
        # It keeps this side's own digests, for a rerun to be held against.
        self._recorder = Recorder(options, source, device, None, lambda: leave_process(options))
        self._recorder.leftovers = leftovers.read
        self.rank = self._recorder.rank
        if self._recorder.writer.id.process:
            refuse(options, f"two processes of the command are both rank {self.rank}; pair one training job at a time")
        self._session = Session(self._plan, self.rank, tensors_change=True)
        self._session.inspect = self._provenance
        machine = self._recorder.machine
        environment = machine.environment | {"command": self._plan.command_line}
        self._session.handshake(self._recorder.world, replace(machine, environment=environment), {})
        self._step = 0
        self._gradient_square = 0.0
        self._sites: dict[str, None] = {}
        self._device_kinds: set[str] = set()
        self._is_over = self._was_stopped = False

    def __call__(self, key: ProbeKey, tensor: Tensor, inputs: int) -> Tensor:
        self._sites[key.site] = None
        self._device_kinds.add(tensor.device.type)
        self._session.progress(key, tensor)
        tensor = self._session.policy(key, self._recorder.injector(key, tensor))
        self._recorder.add(self._session.policy.probes[-1])
        if key.phase is Phase.REDUCED and self._plan.job.mode is Mode.PARAM_SYNC and tensor.is_floating_point():
            self._gradient_square += torch.linalg.vector_norm(tensor, dtype=torch.float64).item() ** 2
        return tensor

    def end_compute(self, step: int, loss: float | None, final: bool = False) -> None:
        if (wanted := self._plan.job.device) not in ("auto", *self._device_kinds):
            used = " and ".join(sorted(self._device_kinds))
            refuse(
                self._options, f"the command computes on {used}, not on {wanted}; to test that, pass --device {used}"
            )
        square, self._gradient_square = self._gradient_square, 0.0
        share = None if loss is None else loss / self._recorder.world
        decision = self._session.end_compute(step, share, square, final)
        self._was_stopped = decision.action == pb.Decision.STOP
        self._is_over = final or self._was_stopped
        if self._is_over and not final:
            self._stop()

    def end_step(self, end: StepEnd) -> None:
        self._recorder.writer.end_step(end)
        if not end.complete:
            if not self._is_over and not self._source.has_failed:
                self.end_compute(end.step, end.loss, final=True)
            return
        self._step = end.step
        self._session.end_update(end.step)
        if self._session.policy.decision.last:
            self._is_over = True
            self._stop()

    def close(self, ending: Ending) -> None:
        self._recorder.close(ending)
        if ending.error or ending.signal:  # The worker reports it.
            return
        if not self._is_over:
            self.end_compute(self._step + 1, None, final=True)
        self._session.finish(self._recorder.final_digest)
        if not self._was_stopped and (idle := self._recorder.idle_faults()):
            sites = ", ".join(list(self._sites)[-_SITES_LISTED:])
            ranks = f"the ranks are 0 to {self._recorder.world - 1}"
            refuse(
                self._options, f"--inject {idle[0]} met no probe in {self._step} steps; {ranks}; sites include {sites}"
            )

    def _provenance(self, order: pb.Decision) -> pb.Inspected:
        log = self._source.provenance
        if self.rank not in order.ranks or not (log and (found := log.at(order.step, order.ordinal))):
            return pb.Inspected()
        operands = {kind: f"{digest:x}" for kind, digest in found.operands.items()}
        imported_since = dict(loaded_software().items() - self._recorder.machine.software.items())
        return pb.Inspected(provenance=found._asdict() | {"operands": imported_since | operands})

    def _stop(self) -> None:
        self._source.close()
        leave_process(self._options)


def attach_to_process(options: AttachOptions, leftovers: Leftovers, signals: Signals) -> None:
    watch_process(options, signals, lambda source, device: PairedSink(options, source, device, leftovers), ExitStack())
