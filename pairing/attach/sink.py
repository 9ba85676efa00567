"""Writes the probes of a user's process to a stream."""

import multiprocessing
import multiprocessing.util
import os
import sys
from array import array
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from pairing.attach.operator_trace import OperatorTrace
from pairing.attach.options import SCRIPT, AttachOptions
from pairing.attach.software import loaded_software
from pairing.attach.source import Source
from pairing.compare.streams import Ending, StepEnd, StreamWriter
from pairing.hardware.environment import describe_machine
from pairing.probe.digest import algorithm
from pairing.probe.faults import parse_fault
from pairing.probe.injector import Injector
from pairing.probe.keys import Phase, Probe, ProbeKey
from pairing.probe.prober import Prober

# Up to this step a zoom logs from the start of the process, where the data and the model were made.
_ZOOM_FROM_START = 5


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


class Recorder:
    """The sink of a recorded run. `stop` ends the script early, and does not return."""

    def __init__(
        self,
        options: AttachOptions,
        source: Source,
        device: torch.device,
        zoom: OperatorTrace | None,
        stop: Callable[[], NoReturn],
    ) -> None:
        self.rank, self.world = rank_and_world()
        self.machine = describe_machine(device)
        self.machine.environment[SCRIPT] = _script_digest()
        self.machine.software.update(loaded_software())
        self.leftovers: Callable[[], list[str]] = list
        self._options, self._source, self._zoom, self._stop = options, source, zoom, stop
        header = asdict(self.machine) | {"identity": {"digest algorithm": algorithm(device.type)}}
        self.writer = StreamWriter(Path(options.folder), self.rank, header)
        self.injector = Injector(options.inject, options.seed, options.attempt)
        self._prober = Prober()
        self._parameters: dict[str, int] = {}

    def __call__(self, key: ProbeKey, tensor: Tensor, inputs: int) -> Tensor:
        tensor = self.injector(key, tensor)
        self._prober.take(key, tensor)
        (probe,) = self._prober.read()
        self.add(probe._replace(inputs=inputs))
        if self._zoom and self._options.zoom == [*self.writer.id, key.step, probe.ordinal]:
            self._zoom.arrive(tensor)
        return tensor

    def add(self, probe: Probe) -> None:
        self.writer.add(probe)
        if probe.key.phase in (Phase.INIT, Phase.UPDATE) and not probe.key.occurrence:
            self._parameters[probe.key.site] = probe.digest

    @property
    def final_digest(self) -> int:
        """Over each parameter as it was last probed, since the model may be gone when the script ends."""
        return xxh3_64_intdigest(array("Q", [value for _, value in sorted(self._parameters.items())]))

    def idle_faults(self) -> list[str]:
        """Those that struck nothing, and were not meant for another rank."""
        others = set(range(self.world)) - {self.rank}
        return [spec for spec in self.injector.idle.values() if parse_fault(spec).rank not in others]

    def end_compute(self, step: int, loss: float | None) -> None:
        pass

    def end_step(self, end: StepEnd) -> None:
        self.writer.end_step(replace(end, loss=None if end.loss is None else end.loss / self.world))
        self._prober.ordinal = 0
        if self._zoom and end.step == self._options.zoom[2] - 2:
            self._zoom.is_on = True
        is_last = end.step == self._options.stop_after and self.writer.id.process >= self._options.stop_from_process
        if is_last and end.complete:
            self._source.close()
            self._stop()

    def close(self, ending: Ending) -> None:
        notes = [*ending.notes, *(f"--inject {spec} met no probe" for spec in self.idle_faults())]
        self.writer.close(replace(ending, notes=notes, final_digest=self.final_digest, leftovers=self.leftovers()))


def zoom_for(options: AttachOptions, stack: ExitStack) -> OperatorTrace | None:
    if not options.zoom:
        return None
    zoom = OperatorTrace(Path(options.folder), options.zoom_against)
    zoom.is_on = options.zoom[2] <= _ZOOM_FROM_START
    stack.enter_context(zoom)
    return zoom
