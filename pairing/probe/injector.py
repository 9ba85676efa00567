"""Plants faults. It is a tap like any other, and no detector knows that it is there."""

import json
import math
import random
import runpy
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from pairing.probe.dispatch import OperatorMode
from pairing.probe.faults import Fault, FaultKind, parse_fault
from pairing.probe.keys import ProbeKey
from pairing.probe.tap import Compute, Tap
from pairing.probe.tensors import as_integers, flattened, in_place_of, unobserved

_STEPS_REMEMBERED = 64


class FaultSource:
    on_strike: Callable[[str], object] | None = None
    """It is given a fault's specification each time that has changed a value."""

    def _strike(self, spec: str, fault: Fault, tensor: Tensor, rng: random.Random) -> Tensor:
        """A copy on the host."""
        struck = _struck(fault, right := tensor.cpu(), rng)
        if self.on_strike and not as_integers(flattened(struck)).equal(as_integers(flattened(right))):
            self.on_strike(spec)
        return struck


class Injector(FaultSource, Tap):
    def __init__(self, specs: Sequence[str], seed: int, first_attempt: int = 0) -> None:
        self._specs, self._faults = specs, [parse_fault(spec) for spec in specs]
        self.idle = dict(enumerate(specs))
        """The specifications that have met no probe that they could strike."""
        self._seed = seed
        self._first_attempt = first_attempt
        self._attempts: dict[int, Counter[ProbeKey]] = {}

    def __call__(self, key: ProbeKey, tensor: Tensor) -> Tensor:
        aimed = [(index, fault) for index, fault in enumerate(self._faults) if fault.aims_at(key)]
        return self._attempt(key, tensor, aimed) if aimed else tensor

    def discard(self, step: int) -> None:
        self._attempts.pop(step, None)

    def around_matmul(self, key: ProbeKey, compute: Compute, *operands: Tensor) -> Compute:
        aimed = [
            (index, fault) for index, fault in enumerate(self._faults) if fault.names_a_matmul and fault.aims_at(key)
        ]

        def faulty() -> Tensor:
            outputs = compute()
            with unobserved():  # Autograd has not saved a matmul's own output, so it can be written to.
                return outputs.copy_(self._attempt(key, outputs.detach(), aimed))

        return faulty if aimed else compute

    def _attempt(self, key: ProbeKey, tensor: Tensor, aimed: list[tuple[int, Fault]]) -> Tensor:
        attempt = self._count_attempt(key)
        for index, fault in aimed:
            draw = attempt if fault.probability else 0
            rng = random.Random(f"{self._seed} {fault.seed} {index} {fault.role} {tuple(key)} {draw}")
            strikes = rng.random() < fault.probability if fault.probability else fault.persistent or not attempt
            if _can_strike(fault, tensor):
                self.idle.pop(index, None)
                tensor = (
                    in_place_of(tensor, self._strike(self._specs[index], fault, tensor, rng)) if strikes else tensor
                )
        return tensor

    def _count_attempt(self, key: ProbeKey) -> int:
        for old in [step for step in self._attempts if step < key.step - _STEPS_REMEMBERED]:
            del self._attempts[old]
        attempts = self._attempts.setdefault(key.step, Counter())
        attempts[key] += 1
        return self._first_attempt + attempts[key] - 1


class FaultyKernels(FaultSource, OperatorMode):
    """Plants the faults that name an operator. Like a defect of the device, they strike whoever calls it."""

    def __init__(self, specs: Sequence[str], seed: int, rank: int) -> None:
        super().__init__()
        faults = {spec: parse_fault(spec) for spec in specs}
        self._faults = {spec: fault for spec, fault in faults.items() if fault.op and fault.rank in (None, rank)}
        self._seed, self._rank, self._calls = seed, rank, count()
        self.idle = dict(self._faults)
        """Those whose operator has given no result that they could strike."""

    def python_command(self) -> list[str]:
        """Runs a script on a device with the same defects."""
        planted = json.dumps([list(self._faults), self._seed, self._rank])
        return [sys.executable, "-m", __name__, planted] if self._faults else [sys.executable]

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        for spec, fault in self._faults.items():
            # An operator that returns nothing has written to its first argument.
            output = tree_leaves(args if result is None else result)[0] if fault.op == str(operator) else None
            if isinstance(output, Tensor) and _can_strike(fault, output):
                self.idle.pop(spec, None)
                rng = random.Random(f"{self._seed} {fault.seed} {next(self._calls) if fault.probability else 0}")
                if rng.random() < (fault.probability or 1):
                    with unobserved():  # With the output's own strides it is a plain copy, and launches no kernel.
                        output.copy_(
                            torch.empty_like(output, device="cpu").copy_(self._strike(spec, fault, output, rng))
                        )
        return result


def _can_strike(fault: Fault, tensor: Tensor) -> bool:
    return bool(tensor.numel()) and fault.fits(8 * tensor.element_size(), tensor.is_floating_point())


def _struck(fault: Fault, tensor: Tensor, rng: random.Random) -> Tensor:
    generator = torch.Generator().manual_seed(rng.getrandbits(63))
    positions = _positions(fault, tensor.numel(), rng, generator)
    flat = tensor.reshape(-1).clone()
    match fault.kind:
        case FaultKind.BITFLIP:
            integers = as_integers(flat)
            masks = _masks(fault, len(positions), 8 * tensor.element_size(), generator)
            integers[positions] ^= masks.to(integers.dtype)
        case FaultKind.SCALE:
            flat[positions] *= fault.factor or 0.0
        case _:
            flat[positions] = {FaultKind.ZERO: 0, FaultKind.NAN: math.nan, FaultKind.INF: math.inf}[fault.kind]
    return flat.view(tensor.shape)


def _positions(fault: Fault, size: int, rng: random.Random, generator: torch.Generator) -> Tensor:
    lane = range(rng.randrange(min(fault.stride, size)), size, fault.stride)
    if fault.rate is None:
        return torch.tensor(rng.sample(lane, min(fault.elements, len(lane))))
    # Double precision, because a float32 draw cannot fall below a rate of under 6e-8.
    struck = torch.rand(len(lane), dtype=torch.float64, generator=generator) < fault.rate
    return struck.nonzero().view(-1) * lane.step + lane.start


def _masks(fault: Fault, count: int, width: int, generator: torch.Generator) -> Tensor:
    if fault.bit is not None:
        bits = torch.full((count, 1), fault.bit)
    else:
        bits = torch.rand(count, width, generator=generator).topk(fault.bits).indices
    return (torch.ones_like(bits) << bits).sum(1)


if __name__ == "__main__":
    _, planted, *sys.argv = sys.argv
    with FaultyKernels(*json.loads(planted)):
        runpy.run_path(sys.argv[0], run_name="__main__")
