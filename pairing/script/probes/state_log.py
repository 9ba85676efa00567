"""The one record of what fed a script's tensors. None of it is a mismatch: it explains one.

Two samplers write to it. `StepSampler` looks at each step, and what it sees is stored beside the probes. `CallSampler`
looks at each call of a paired script, and that is only kept until the next step ends.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from pairing.compare.recorded_state import Item, Moment, State
from pairing.compare.streams import StreamWriter
from pairing.probe.digest import Digests

Value = Callable[[], object] | object
"""One that needs a device is a function, and is called once the device has delivered."""
_OPERAND_OF = {Item.SETTING: "optimizer settings"}


class Operand(NamedTuple):
    kind: str
    name: str | None
    value: Value
    is_no_grad: bool = False
    """It fed a call without gradients, and so nothing that trains."""


class StateLog:
    def __init__(self, stream: Callable[[], StreamWriter | None], digests: Digests, *, keeps_operands: bool) -> None:
        self._stream, self._digests, self._keeps_operands = stream, digests, keeps_operands
        self._written: State = {}
        self._pending: State = {}
        self._operands: list[Operand] = []

    def note(self, item: Item, name: str, value: Value) -> None:
        self._pending[item, name] = value
        if self._keeps_operands and item in _OPERAND_OF:
            self.note_operand(Operand(_OPERAND_OF[item], name, value))

    def note_operand(self, operand: Operand) -> None:
        self._operands.append(operand)

    def write(self, step: int, moment: Moment) -> None:
        """What has changed since it was last stored."""
        pending, self._pending, stream = self._pending, {}, self._stream()

        def write_changes() -> None:
            now = {key: _read(value) for key, value in pending.items()}
            changed = {key: value for key, value in now.items() if value not in (None, self._written.get(key))}
            if stream and changed:
                stream.add_state(step, moment, changed)
                self._written |= changed

        self._digests.then(write_changes)

    def operands_so_far(self, *, with_no_grad: bool) -> Callable[[], dict[str, int]]:
        """By kind: a digest of the set of all that the step has used. Few are asked for, so they are added up late."""
        return partial(_add_up, self._operands, len(self._operands), with_no_grad)

    def begin_step(self) -> None:
        self._operands = []


def _read(value: Value) -> object:
    return value() if callable(value) else value


def _add_up(operands: list[Operand], count: int, with_no_grad: bool) -> dict[str, int]:
    fed = (each for each in operands[:count] if with_no_grad or not each.is_no_grad)
    digests: dict[str, int] = defaultdict(int)
    for kind, text in dict.fromkeys((each.kind, repr((each.name, _read(each.value)))) for each in fed):
        digests[kind] ^= xxh3_64_intdigest(text.encode())
    return digests
