"""Computes a tensor of the built-in job again, with its operators logged. It changes nothing that the job keeps."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from pairing.attribution.requests import Capture
from pairing.attribution.tester import Logged
from pairing.builtin.trainer import Trainer
from pairing.builtin.weights import initial_weights
from pairing.compare.mismatch import Mismatch
from pairing.operators.blocks import MAX_KEPT_BYTES, block_of
from pairing.operators.operator_log import OperatorLog
from pairing.probe.digest import digest
from pairing.probe.keys import Phase, ProbeKey
from pairing.probe.loop import sum_of_squares
from pairing.probe.tap import Compute, Tap
from pairing.probe.tensors import unobserved

# An update reads four float32 tensors for each parameter, and writes up to as many.
_CHUNK_ELEMENTS = MAX_KEPT_BYTES // (8 * 4) - 1024
_Chunk = dict[str, slice]


class _Logging(Tap):
    """Tells the log of each probe, up to the one that differed. The tap that it is given stands for the hardware."""

    def __init__(self, log: OperatorLog, key: ProbeKey, hardware: Tap) -> None:
        self.logged, self._key, self._hardware = Logged(log), key, hardware

    def __call__(self, key: ProbeKey, tensor: Tensor) -> Tensor:
        with unobserved():
            tensor, log = self._hardware(key, tensor), self.logged.log
            if key == self._key and log.is_on:
                self.logged = Logged(log, log.arrive(tensor), digest(tensor))
            log.note_probe(tensor)
        return tensor

    def around_matmul(self, key: ProbeKey, compute: Compute, *operands: Tensor) -> Compute:
        return self._hardware.around_matmul(key, compute, *operands)


def capture(trainer: Trainer, hardware: Tap, request: Capture) -> Logged:
    """The first pass finds the block, and the second keeps its inputs."""
    key, num_chunks = request.mismatch.key._replace(rank=trainer.mesh.all_ranks.rank), 1
    compute: Callable[[Tap], object] = partial(trainer.compute, key.step)
    if key.phase is Phase.INIT:
        compute = partial(_initialize, trainer, key)
    elif key.phase is Phase.UPDATE:
        chunks, gradients = _chunks(trainer, request.mismatch), trainer.compute(key.step, hardware).shards
        compute = partial(_update, trainer, key, gradients, chunks[request.chunk % len(chunks)])
        num_chunks = len(chunks)

    logged = None
    for _ in range(2):
        log = OperatorLog(is_on=request.is_wanted, notes_lines=False)
        if logged and logged.target:
            log.keep_inputs_of(block_of(logged.log.operators, logged.target))
        with log:
            compute(tap := _Logging(log, key, hardware))
        logged = tap.logged
    return Logged(log, tap.logged.target, tap.logged.digest, num_chunks)


def _initialize(trainer: Trainer, key: ProbeKey, tap: Tap) -> None:
    inputs = trainer.inputs
    weights = initial_weights(inputs.architecture, inputs.weight_sources, trainer.job.seed, trainer.mesh.tp)
    tap(key, next(weight for name, weight in weights if name == key.site).to(trainer.device))


def _chunks(trainer: Trainer, mismatch: Mismatch) -> list[_Chunk]:
    """The parameter that differed, piece by piece. Then all of them at once, as in a real update, if they fit."""
    masters = trainer.optimizer.masters
    starts = range(0, max(len(masters[mismatch.site]), 1), _CHUNK_ELEMENTS)
    pieces = [{mismatch.site: slice(start, start + _CHUNK_ELEMENTS)} for start in starts]
    if sum(map(len, masters.values())) <= _CHUNK_ELEMENTS:
        pieces.append(dict.fromkeys(masters, slice(None)))
    return pieces


def _update(trainer: Trainer, key: ProbeKey, gradients: dict[str, Tensor], chunk: _Chunk, tap: Tap) -> None:
    """The state that the update began from is gone, so this one starts from copies of the present state."""
    state_of = trainer.optimizer.state_of
    with unobserved():
        shards = {name: gradients[name][part].clone() for name, part in chunk.items()}
        states = {name: [each[part].clone() for each in state_of(name)] for name, part in chunk.items()}
    trainer.update(key.step, shards, lambda: sum_of_squares(list(shards.values())), states)
    tap(key, states[key.site][key.occurrence])
