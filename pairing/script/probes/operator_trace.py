"""In a script's rerun, logs the operators on the way to one probe of each rank, and keeps what is asked for."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pairing.compare.streams import StreamId
from pairing.files import atomic_write
from pairing.operators.blocks import block_of
from pairing.operators.logged import View, operators_file, read_operators, target_file
from pairing.operators.operator_log import OperatorLog
from pairing.probe.difference import TensorDiff
from pairing.probe.digest import digest
from pairing.probe.tensors import memory_of
from pairing.script.launch.instruments import LaunchOptions
from pairing.script.lines.line_log import LineLog
from pairing.script.probes.block_store import BlockStore

FROM_THE_START = 5
"""Up to this step it logs from the start of the process, where the data and the model were made."""


class OperatorTrace(OperatorLog):
    def __init__(self, options: LaunchOptions, rank: int, lines: LineLog | None = None) -> None:
        """`rank` is the best guess so far."""
        super().__init__()
        self.target: View | None = None
        self.target_digest = 0
        """As its probe has it."""
        self.target_device = torch.device("cpu")
        self._tracing, self._folder, self._step = options.tracing, options.scratch.path, options.tracing.targets[0][2]
        self.is_on = self._step <= FROM_THE_START
        self._line_log, self._visits = lines, list[int | None]()
        self._store: BlockStore | None = None
        self._stream = StreamId(0, -1)
        self.follow(StreamId(0, rank))

    def follow(self, stream: StreamId) -> None:
        earlier, self._stream, tracing = self._stream, stream, self._tracing
        folder = tracing.measure_against if tracing.stores_block else tracing.keep_block_of
        if stream != earlier and folder and target_file(Path(folder), stream.rank).exists():
            self.keep_inputs_of(block := block_of(*read_operators(Path(folder), stream.rank)))
            self._store = BlockStore(block) if tracing.stores_block else None

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._store and self.is_on:
            self._store.repeat_if_wanted(operator, args, kwargs, self.line)
        result = super().run(operator, args, kwargs)
        self._note_visit()
        return result

    def on_probe(self, step: int, ordinal: int, tensor: Tensor) -> None:
        if [*self._stream, step, ordinal] not in self._tracing.targets:
            return self.note_probe(tensor)
        self.target, self.target_digest, self.target_device = self.arrive(tensor), digest(tensor), tensor.device
        self._note_visit()
        return None if self._tracing.keep_block_of else self._write(tensor, self.target)

    def on_step_end(self, step: int) -> None:
        self.is_on |= step == self._step - 2

    def _note_visit(self) -> None:
        self._visits += [self._line_log.visit if self._line_log else None] * (len(self.operators) - len(self._visits))

    def _write(self, tensor: Tensor, view: View) -> None:
        dense, against, rank = tensor.cpu().contiguous(), self._tracing.measure_against, self._stream.rank
        target: dict[str, object] = {"value": view, "digest": self.target_digest, "visits": self._visits}
        operators_file(self._folder, rank).write_text("\n".join(map(json.dumps, self.operators)))
        if not against:
            _tensor_file(self._folder, rank).write_bytes(memory_of(dense))
        elif (path := _tensor_file(Path(against), rank)).exists() and path.stat().st_size == dense.nbytes:
            earlier = torch.empty_like(dense)
            memory_of(earlier)[:] = path.read_bytes()
            target["difference"] = TensorDiff.between(earlier, dense).describe()
        if self._store:
            self._store.write(self._folder, rank, block_of(self.operators, view), self.kept, tensor.device)
        # The launcher ends the command as soon as every rank's exists.
        with atomic_write(target_file(self._folder, rank)) as partial:
            partial.write_text(json.dumps(target))


def _tensor_file(folder: Path, rank: int) -> Path:
    return folder / f"tensor-{rank}.bin"
