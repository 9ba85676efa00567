"""In a script's rerun, logs the operators on the way to one probe of each rank, and keeps what is asked for."""

import json
from pathlib import Path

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

_TENSOR_FILE = "tensor.bin"
# Up to this step it logs from the start of the process, where the data and the model were made.
_FROM_THE_START = 5


class OperatorTrace(OperatorLog):
    def __init__(self, options: LaunchOptions, rank: int) -> None:
        """`rank` is the best guess so far."""
        super().__init__()
        self.target: View | None = None
        self.target_digest = 0
        """As its probe has it."""
        self.target_device = torch.device("cpu")
        self._options, self._folder, self._step = options, options.scratch.path, options.tracing.targets[0][2]
        self.is_on = self._step <= _FROM_THE_START
        self._stream = StreamId(0, -1)
        self.follow(StreamId(0, rank))

    def follow(self, stream: StreamId) -> None:
        earlier, self._stream = self._stream, stream
        folder = Path(self._options.tracing.keep_block_of)
        if stream != earlier and self._options.tracing.keep_block_of and target_file(folder, stream.rank).exists():
            self.keep_inputs_of(block_of(*read_operators(folder, stream.rank)))

    def on_probe(self, step: int, ordinal: int, tensor: Tensor) -> None:
        if [*self._stream, step, ordinal] not in self._options.tracing.targets:
            return self.note_probe(tensor)
        self.target, self.target_digest, self.target_device = self.arrive(tensor), digest(tensor), tensor.device
        return None if self._options.tracing.keep_block_of else self._write(tensor)

    def on_step_end(self, step: int) -> None:
        self.is_on |= step == self._step - 2

    def _write(self, tensor: Tensor) -> None:
        dense, against = tensor.cpu().contiguous(), self._options.tracing.measure_against
        target: dict[str, object] = {"value": self.target, "digest": self.target_digest}
        operators_file(self._folder, self._stream.rank).write_text("\n".join(map(json.dumps, self.operators)))
        if not against:
            (self._folder / _TENSOR_FILE).write_bytes(memory_of(dense))
        elif (path := Path(against, _TENSOR_FILE)).exists() and path.stat().st_size == dense.nbytes:
            earlier = torch.empty_like(dense)
            memory_of(earlier)[:] = path.read_bytes()
            target["difference"] = TensorDiff.between(earlier, dense).describe()
        # The launcher ends the command as soon as every rank's exists.
        with atomic_write(target_file(self._folder, self._stream.rank)) as partial:
            partial.write_text(json.dumps(target))
