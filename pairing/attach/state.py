"""Records a script's state beside its probes: generators, optimizer settings and state, the loss scale, and buffers.

None of it is a mismatch. It explains one.
"""

from collections.abc import Iterator, Mapping
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.optim import Optimizer

from pairing.attach.generators import generator_states
from pairing.attach.names import Names
from pairing.attach.replicas import count_collectives, replica_groups
from pairing.attach.steps import Steps
from pairing.attach.tensors import digest_of_live, plain_parts, tensors_in
from pairing.compare.state import Item, Moment, State
from pairing.compare.streams import StreamWriter
from pairing.probe.digest import digest
from pairing.probe.tensors import dtype_name

Parameters = list[tuple[str, Tensor]]


class StateLog:
    def __init__(self, names: Names, steps: Steps) -> None:
        self._names, self._steps = names, steps
        self._written: State = {}
        self._pending: State = {}
        self._num_with_state: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
        self._before_recomputing: dict[str, tuple[nn.Module, str, int]] = {}
        self._started, self._collectives = 0, count_collectives()

    def write(self, stream: StreamWriter, step: int, moment: Moment) -> None:
        """Only what has changed."""
        now = self._pending | {(Item.GENERATOR, name): state for name, state in generator_states().items()}
        if changed := {key: value for key, value in now.items() if self._written.get(key) != value}:
            stream.add_state(step, moment, changed)
        self._written |= changed
        self._pending = {}

    def start_training(self, stream: StreamWriter, step: int) -> None:
        if step > self._started:
            self._started, self._collectives = step, count_collectives()
            for name, buffer in self._names.buffers().items():
                self._pending[Item.BUFFER, name] = f"{digest_of_live([buffer]):x}"
            self.write(stream, step, Moment.START)

    def before_recomputing(self, module: nn.Module) -> None:
        for name, buffer in module._buffers.items():
            if buffer is not None:
                entry = module, name, digest_of_live([buffer])
                self._before_recomputing.setdefault(self._names.of_buffer(module, name), entry)

    def after_backward(self) -> None:
        while self._before_recomputing:
            site, (module, name, before) = self._before_recomputing.popitem()
            if digest_of_live([module._buffers.get(name)]) != before:
                self._pending[Item.REWRITTEN, site] = "yes"

    def before_update(self, stream: StreamWriter, step: int, optimizer: Optimizer, parameters: Parameters) -> None:
        name = self._steps.name_of(optimizer)
        self._pending |= {(Item.SETTING, f"{name}'s {key}"): value for key, value in _settings(optimizer)}
        if self._steps.last_scale:
            self._pending[Item.LOSS_SCALE, "the loss scale"] = repr(self._steps.last_scale)
        if optimizer not in self._num_with_state:  # What it holds before its first step was loaded.
            self._num_with_state[optimizer] = -1
            is_isolated = count_collectives() == self._collectives
            self._pending |= replica_groups(self._names, parameters, is_isolated=is_isolated)
            for site, parameter in parameters:
                parts = _parts(optimizer.state.get(parameter, {}))
                self._pending[Item.LOADED, site] = [(key, dtype_name(each), digest(each)) for key, each in parts]
        for _, parameter in parameters[:1]:
            if (count := optimizer.state.get(parameter, {}).get("step")) is not None:
                self._pending[Item.STEP_COUNT, name] = _small(count)
        self.write(stream, step, Moment.UPDATE)

    def after_update(self, stream: StreamWriter, step: int, optimizer: Optimizer, parameters: Parameters) -> None:
        """The names of what the update's probes only number."""
        if self._num_with_state.get(optimizer) != len(optimizer.state):
            self._num_with_state[optimizer] = len(optimizer.state)
            for site, parameter in parameters:
                parts = _parts(optimizer.state.get(parameter, {}))
                self._pending[Item.LAYOUT, site] = [(key, dtype_name(each)) for key, each in parts]
            self.write(stream, step, Moment.END)


def _parts(state: Mapping[str, object]) -> list[tuple[str, Tensor]]:
    return [
        (str(key), part) for key, value in state.items() for each in tensors_in(value) for part in plain_parts(each)
    ]


def _settings(optimizer: Optimizer) -> Iterator[tuple[str, str]]:
    for number, group in enumerate(optimizer.param_groups):
        where = f" in group {number}" * bool(number)
        for key, value in group.items():
            if key not in ("params", "param_names") and (text := _small(value)):
                yield f"{key}{where}", text


def _small(value: object) -> str:
    """Empty if it is no number, flag or word, nor a few of those."""
    if isinstance(value, Tensor):
        return " ".join(repr(part.item()) for part in plain_parts(value) if part.numel() == 1)
    if isinstance(value, tuple | list) and len(value) <= 8:
        return f"({', '.join(map(_small, value))})"
    if isinstance(value, float):
        return repr(float(value))  # NumPy's would name its type.
    return str(value)[:80] if isinstance(value, int | str | None) else ""
