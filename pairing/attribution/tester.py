"""A rank's part in attribution: it answers the coordinator's requests, and holds one block or one operator."""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load, save
from torch import Tensor

from pairing.attribution import requests as ask
from pairing.attribution.repetition import Repeatable, places_for, repeat
from pairing.attribution.reproducer import files_of
from pairing.hardware.gpus import kernels_launched_by
from pairing.operators import repro
from pairing.operators.block_runner import BlockRunner
from pairing.operators.blocks import MAX_KEPT_BYTES, block_of
from pairing.operators.bound import BoundOperator, from_safetensors, to_safetensors
from pairing.operators.logged import View
from pairing.operators.operator_log import OperatorLog
from pairing.operators.shuffle import differing, shuffle
from pairing.probe.difference import TensorDiff


@dataclass(frozen=True)
class Logged:
    """What a workload makes of a request to capture."""

    log: OperatorLog
    target: View | None = None
    """None if it never came to that probe."""
    digest: int = 0
    num_chunks: int = 1
    device: torch.device | None = None
    """Where to run it again, if the rank has several."""


class OperatorTester:
    def __init__(
        self, device: torch.device, capture: Callable[[ask.Capture], Logged], python: Sequence[str] = (sys.executable,)
    ) -> None:
        """`python` is the command that runs a script on this node."""
        self._device, self._capture, self._python = device, capture, python
        self.forget()

    def forget(self) -> None:
        self._block: BlockRunner | None = None
        self._real: BoundOperator | None = None
        self._call: BoundOperator | None = None
        self._samples: dict[int, list[Tensor]] = {}

    def answer(self, request: ask.Parcel) -> ask.Parcel:
        """A capture that fails is the workload's failure. Any other only ends the attribution."""
        if isinstance(request, ask.Capture):
            return self._on_capture(request)
        try:
            return self._on_block(request) or self._on_operator(request)
        except (RuntimeError, ValueError, TypeError, LookupError, OSError, MemoryError) as error:
            first_line = str(error).partition("\n")[0][:300]
            name, refuses, _ = first_line.partition(" does not have a deterministic implementation")
            return ask.Problem(detail=f"{type(error).__name__}: {first_line}", refused_by=name if refuses else "")

    def _on_capture(self, request: ask.Capture) -> ask.Captured:
        self.forget()
        logged = self._capture(request)
        self._device = logged.device or self._device
        if not (request.is_wanted and logged.target):
            return ask.Captured()
        block, kept = block_of(logged.log.operators, logged.target), logged.log.kept
        if has_inputs := kept.keys() >= set(block.inputs.values()):
            self._block = BlockRunner(block, {memory: kept[each] for memory, each in block.inputs.items()})
        kept.clear()
        return ask.Captured(block=block, digest=logged.digest, has_inputs=has_inputs, num_chunks=logged.num_chunks)

    def _on_block(self, request: ask.Parcel) -> ask.Parcel | None:
        match request, self._block:
            case ask.BlockInputs(), _:
                self._block = None
                self._block = BlockRunner(request.block, {int(k): each for k, each in load(request.tensors).items()})
                return ask.Loaded()
            case ask.SendBlock(), BlockRunner(block, inputs):
                return ask.BlockInputs(block=block, tensors=save({str(k): each for k, each in inputs.items()}))
            case ask.Repeat(), BlockRunner() as runner:
                return self._repeat(runner, request, samples=None)
            case ask.SendOperator(position=int(position)), BlockRunner() as runner:
                operator = runner.block.operators[position]
                if (size := sum(view.nbytes for view in (*operator.inputs, *operator.outputs))) > MAX_KEPT_BYTES:
                    return ask.Problem(
                        detail=f"its tensors take {size >> 20:,} MiB, over the cap of {MAX_KEPT_BYTES >> 20:,} MiB"
                    )
                with repro.conditions(runner.flags, None, runner.flags["threads"]):
                    return _inputs_of(runner.isolate(position, self._device))
        return None

    def _on_operator(self, request: ask.Parcel) -> ask.Parcel:
        match request, self._call:
            case ask.OperatorCase(), _:
                self.forget()
                self._real = self._call = BoundOperator(request.call, from_safetensors("input", request.tensors))
                return ask.Loaded(kernels=_kernels_of(self._call, self._device))
            case ask.VaryInputs(), BoundOperator() if self._real:
                smaller = self._real.shrunk(request.longest) if request.longest else self._real
                self._call, self._samples = smaller.randomized() if request.is_random else smaller, {}
                return ask.Loaded()
            case ask.SendOperator(), BoundOperator() as call:
                return _inputs_of(call)
            case ask.Repeat(), BoundOperator() as call:
                return self._repeat(call, request, self._samples)
            case ask.SendOutputs(), BoundOperator():
                digest = min(self._samples.keys() - {request.other_than})
                return ask.Outputs(digest=digest, tensors=to_safetensors("output", self._samples[digest]))
            case ask.CompareOutputs(), BoundOperator() as call:
                return self._compare(call, request)
            case ask.CheckAlone(), BoundOperator() as call:
                outputs = self._samples[next(iter(self._samples)) if request.digest is None else request.digest]
                return judge_alone(call, outputs, wants_bounds=request.wants_bounds)
            case ask.RunReproducer(), BoundOperator() as call:
                return self._run_reproducer(call, request)
        raise ValueError(f"{type(request).__name__} came out of turn")

    def _repeat(self, work: Repeatable, request: ask.Repeat, samples: dict[int, list[Tensor]] | None) -> ask.Repeated:
        return ask.Repeated(results=list(repeat(work, places_for(work, self._device, request), request, samples)))

    def _compare(self, call: BoundOperator, request: ask.CompareOutputs) -> ask.Compared:
        from pairing.operators.float64 import check_in_float64  # Its decompositions take a second to import.

        ours, theirs = self._samples[request.digest], from_safetensors("output", request.tensors)
        with repro.conditions(call.flags, request.core):
            device = repro.device_of(call.device_kind, self._device)
            seconds = request.shuffle_seconds
            shuffles = {} if seconds is None else dict(shuffle(call, device, ours, theirs, seconds))
        difference = next((each for each in map(TensorDiff.between, ours, theirs) if each.elements), None)
        return ask.Compared(
            difference=difference and difference.describe(),
            differing=list(map(differing, ours, theirs)),
            float64=check_in_float64(call, ours, theirs),
            shuffles=shuffles,
        )

    def _run_reproducer(self, call: BoundOperator, request: ask.RunReproducer) -> ask.Exited:
        """The script is this node's own copy. Only data has crossed the wire."""
        files = files_of(request.description, to_safetensors("input", call.values), request.tensors)
        core = "" if request.core is None else f":{request.core}"
        device = f"cpu{core}" if call.device_kind == "cpu" else str(self._device)
        with tempfile.TemporaryDirectory(prefix="pairing-") as folder, suppress(subprocess.TimeoutExpired):
            for name, content in files.items():
                Path(folder, name).write_bytes(content)
            command = [*self._python, str(Path(folder, "repro.py")), "--device", device]
            done = subprocess.run(command, timeout=request.seconds, stdout=subprocess.PIPE, text=True)
            code = done.returncode if done.stdout else repro.CANNOT_TELL  # Python itself exits 1 if it cannot start.
            if code == repro.CANNOT_TELL and call.device_kind != "cpu":
                # No second process can open a GPU that is in exclusive mode, or too full for another context.
                return ask.Exited(code=repro.main(["--device", device], Path(folder)), in_a_new_process=False)
            return ask.Exited(code=code)
        return ask.Exited(code=None)


def judge_alone(call: BoundOperator, outputs: Sequence[Tensor], *, wants_bounds: bool = False) -> ask.Bounds:
    from pairing.operators.float64 import FAR, exact_outputs, num_beyond

    if not (exact := exact_outputs(call, outputs)):
        return ask.Bounds(beyond=None)
    named: dict[str, Tensor] = {}
    if wants_bounds:
        for number, (value, bound) in exact.items():
            named |= {f"output{number}": torch.tensor(value), f"bound{number}": torch.tensor(FAR * bound)}
    return ask.Bounds(
        beyond=num_beyond(exact, outputs), far_beyond=num_beyond(exact, outputs, FAR), tensors=save(named)
    )


def case_without_nans(call: BoundOperator) -> ask.OperatorCase:
    return _inputs_of(BoundOperator(call.description, list(map(_without_nans, call.values))))


def _without_nans(tensor: Tensor) -> Tensor:
    """No test can say which of two NaNs is right. Positive values suit every argument, such as a second moment."""
    if not tensor.is_floating_point():
        return tensor
    others = torch.rand(tensor.shape, generator=torch.Generator().manual_seed(0)).add(0.1).to(tensor.dtype)
    return others.where(tensor.isnan(), tensor)


def _inputs_of(call: BoundOperator) -> ask.OperatorCase:
    return ask.OperatorCase(call=call.description, tensors=to_safetensors("input", call.values))


def _kernels_of(call: BoundOperator, device: torch.device) -> list[str]:
    """On a CPU, the environment says which kernels run."""
    if call.device_kind == "cpu":
        return []
    with repro.conditions(call.flags, None):
        return kernels_launched_by(call.on(device), device)
