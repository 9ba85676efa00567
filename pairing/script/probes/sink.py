"""Where a script's probes go: to a stream on disk and, in a paired run, to the other side."""

import multiprocessing
import os
import sys
from array import array
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from pairing.compare.streams import SCRIPT, Ending, StepEnd, StreamWriter
from pairing.hardware.environment import describe_machine
from pairing.hardware.gpus import is_gpu
from pairing.hardware.topology import order_of_sums
from pairing.probe.digest import Digest, Digests, algorithm, notes_on_digests
from pairing.probe.faults import parse_fault
from pairing.probe.injector import Injector
from pairing.probe.keys import Context, Phase, ProbeKey, WorkloadKind
from pairing.probe.prober import Prober
from pairing.script.launch.instruments import LaunchOptions
from pairing.script.probes.call_sampler import CallSampler
from pairing.script.probes.operator_trace import OperatorTrace
from pairing.script.probes.software import loaded_software

# A long evaluation must not fill memory. Where resolving means waiting for a device, it is put off for longer.
MOST_UNRESOLVED, _MOST_PENDING = 1 << 12, 1 << 16


def rank_and_world() -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    if os.environ.get("RANK", "").isdecimal():
        return int(os.environ["RANK"]), int(os.environ.get("WORLD_SIZE", 1))
    lineage: tuple[int, ...] = multiprocessing.current_process()._identity
    return (lineage[-1] - 1 if lineage else 0), 1


def _script_digest() -> str:
    try:
        return xxh3_64_hexdigest(Path(sys.modules["__main__"].__file__ or "").read_bytes())
    except (AttributeError, OSError):
        return "no file"


class Peer(Protocol):
    """The other side of a pair. It takes the probes, and answers each stage with whether to stop."""

    prober: Prober

    def on_probe(self, key: ProbeKey, tensor: Tensor) -> None: ...

    def on_new_device(self) -> None: ...

    def end_compute(self, step: int, loss: float | None) -> bool: ...

    def end_update(self, step: int) -> bool: ...

    def close(self, ending: Ending, unfinished_loss: float | None) -> None: ...


Join = Callable[["Sink"], Peer]


class Sink:
    """It is opened at the first probe, when the rank is known. `end_compute` and `end_step` say whether to stop."""

    def __init__(
        self,
        options: LaunchOptions,
        device: torch.device,
        digests: Digests,
        provenance: CallSampler | None,
        trace: OperatorTrace | None = None,
        join: Join | None = None,
    ) -> None:
        self.options, self.digests, self.provenance, self.trace = options, digests, provenance, trace
        self.rank, self.world = rank_and_world()
        self.identity = {"digest algorithm": algorithm("cpu" if options.is_a_diff else device.type)}
        self._devices, self._has_the_cpu = [device], device.type == "cpu"
        self.stream = StreamWriter(options.scratch.path, self.rank, self._describe())
        if trace:
            trace.follow(self.stream.id)
        self._injector = Injector(options.faults.specs, options.faults.seed, options.faults.attempt)
        self._injector.on_strike = cache(options.scratch.note_strike)
        self._peer = join(self) if join else None
        self.prober = self._peer.prober if self._peer else Prober(self.stream.add, (), digests)
        self.only_records = not (join or trace or options.faults.specs)
        self._unfinished_loss: float | None = None
        self._added: dict[ProbeKey, tuple[Tensor, Tensor]] = {}
        """Those that may have to be replaced: each as the script has it, and as it was probed."""

    def _describe(self) -> dict[str, object]:
        """A rank's device is its first accelerator, even if a module ran on the CPU before."""
        self.device, *others = [each for each in self._devices if each.type != "cpu"] or self._devices
        self.machine = describe_machine(self.device, *others)
        self.machine.environment[SCRIPT] = _script_digest()
        self.machine.software.update(loaded_software())
        if is_gpu(self.device.type):
            self.machine.software.update(order_of_sums(self.device, self.world))
        self.machine.notes.extend(notes_on_digests(self.device))
        return asdict(self.machine) | {"identity": self.identity, "workload": WorkloadKind.SCRIPT}

    def _note_device(self, device: torch.device) -> None:
        self._devices.append(device)
        if device.type != "cpu":
            self.stream.replace_header(self._describe())
            if self._peer:
                self._peer.on_new_device()

    def add(self, key: ProbeKey, ordinal: int, tensor: Tensor, context: Context, inputs: Digest | None) -> Digest:
        if not (self._has_the_cpu and tensor.is_cpu) and tensor.device not in self._devices:
            self._note_device(tensor.device)
        if self.only_records:
            return self.prober.add(key, tensor, context, inputs)
        probed = self._injector(key, tensor) if self.options.faults.specs else tensor
        if self._peer or probed is not tensor:
            self._added[key] = tensor, probed
        if self._peer:
            self._peer.on_probe(key, probed)
        if self.trace:
            self.trace.on_probe(key.step, ordinal, probed)
        return self.prober.add(key, probed, context, inputs)

    def replacements(self, step: int, phase: Phase, waits: bool) -> Sequence[tuple[Tensor, Tensor]]:
        """Of the probes added since the last call: each tensor that must give way, and what to put in its place."""
        count = len(self.prober.unresolved)
        is_full = count > MOST_UNRESOLVED and (count > _MOST_PENDING or not self.digests.is_pending)
        overwrites = self.prober.resolve(step) if waits or is_full or phase in self.prober.immediate else {}
        if not self._added:
            return ()
        added, self._added = self._added, {}
        pairs = ((tensor, overwrites.get(key, probed)) for key, (tensor, probed) in added.items())
        return [(tensor, right) for tensor, right in pairs if right is not tensor]

    def end_compute(self, step: int, loss: float | None) -> bool:
        return bool(self._peer and self._peer.end_compute(step, loss and loss / self.world))

    def end_step(self, end: StepEnd) -> bool:
        options, loss = self.options, end.loss and end.loss / self.world
        self.stream.end_step(replace(end, loss=loss))
        if self.trace:
            self.trace.on_step_end(end.step)
        if not end.complete:
            self._unfinished_loss = loss
            return False
        if self._peer:
            return self._peer.end_update(end.step)
        return end.step == options.limit.step and self.stream.id.process >= options.limit.from_process

    def close(self, ending: Ending) -> None:
        """The final digest is over each parameter as it was last probed, since the model may be gone by now."""
        final_digest = xxh3_64_intdigest(array("Q", [value for _, value in sorted(self.stream.weights.items())]))
        notes = [*ending.notes, *(f"--inject {spec} met no probe" for spec in self.idle_faults())]
        self.stream.close(ending := replace(ending, notes=notes, final_digest=final_digest))
        if self._peer:
            self._peer.close(ending, self._unfinished_loss)

    def idle_faults(self) -> list[str]:
        """Those that struck nothing, and were not meant for another rank."""
        others = set(range(self.world)) - {self.rank}
        return [spec for spec in self._injector.idle.values() if parse_fault(spec).rank not in others]
