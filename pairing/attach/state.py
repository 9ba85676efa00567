"""Records a script's state beside its probes: generators, optimizer settings and state, the loss scale, and buffers.

None of it is a mismatch. It explains one.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.optim import Optimizer

from pairing.attach.generators import generator_states
from pairing.attach.names import Names
from pairing.attach.replicas import equalize_buffers, replica_groups
from pairing.attach.steps import Steps
from pairing.attach.tensors import digest_of_live, plain_parts, tensors_in
from pairing.attach.traffic import Traffic
from pairing.compare.state import Item, Moment, State
from pairing.compare.streams import StreamWriter
from pairing.probe.digest import Digest, Digests
from pairing.probe.tensors import dtype_name

Parameters = list[tuple[str, Tensor]]


class StateLog:
    """A value that needs a device is a function, and its line is written once the device has delivered it."""

    def __init__(
        self, names: Names, steps: Steps, digests: Digests, traffic: Traffic, equalized_buffers: Sequence[str]
    ) -> None:
        self._traffic = traffic
        self._names, self._steps, self._digests, self._equalized = names, steps, digests, equalized_buffers
        self._written: State = {}
        self._pending: State = {}
        self._num_with_state: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
        self._before_recomputing: dict[str, tuple[nn.Module, str, Digest]] = {}
        self._rewritten: dict[str, list[tuple[Digest, Digest]]] = defaultdict(list)
        self._started, self._collectives = 0, self._traffic.count()

    def write(self, stream: StreamWriter, step: int, moment: Moment) -> None:
        """Only what has changed."""
        pending = self._pending | {(Item.GENERATOR, name): state for name, state in generator_states().items()}
        pending |= {(Item.REWRITTEN, site): partial(_yes_if_any_differ, each) for site, each in self._rewritten.items()}
        self._pending, self._rewritten = {}, defaultdict(list)

        def write_changes() -> None:
            now = {key: value() if callable(value) else value for key, value in pending.items()}
            if changed := {key: value for key, value in now.items() if value not in (None, self._written.get(key))}:
                stream.add_state(step, moment, changed)
            self._written |= changed

        self._digests.then(write_changes)

    def start_training(self, stream: StreamWriter, step: int) -> None:
        if step > self._started:
            if self._equalized and step > 1:
                equalize_buffers(self._names, self._equalized)
            self._started, self._collectives = step, self._traffic.count()
            for name, buffer in self._names.buffers().items():
                self._pending[Item.BUFFER, name] = partial(_in_hex, digest_of_live(self._digests, [buffer]))
            self.write(stream, step, Moment.START)

    def before_recomputing(self, module: nn.Module) -> None:
        for name, buffer in module._buffers.items():
            if buffer is not None:
                entry = module, name, digest_of_live(self._digests, [buffer])
                self._before_recomputing.setdefault(self._names.of_buffer(module, name), entry)

    def after_backward(self) -> None:
        while self._before_recomputing:
            site, (module, name, before) = self._before_recomputing.popitem()
            self._rewritten[site].append((before, digest_of_live(self._digests, [module._buffers.get(name)])))

    def before_update(self, stream: StreamWriter, step: int, optimizer: Optimizer, parameters: Parameters) -> None:
        name, steps = self._steps.name_of(optimizer), self._steps
        for number, group in enumerate(optimizer.param_groups):
            for key in (key for key in group if key not in ("params", "param_names")):
                setting = f"{name}'s {key}" + f" in group {number}" * bool(number)
                self._pending[Item.SETTING, setting] = self._small(group[key])
        self._pending[Item.LOSS_SCALE, "the loss scale"] = lambda: repr(steps.last_scale) if steps.last_scale else None
        if optimizer not in self._num_with_state:  # What it holds before its first step was loaded.
            self._num_with_state[optimizer] = -1
            is_isolated = self._traffic.count() == self._collectives
            self._pending |= replica_groups(self._names, parameters, is_isolated=is_isolated)
            for site, parameter in parameters:
                parts = _parts(optimizer.state.get(parameter, {}))
                loaded = [(key, dtype_name(each), self._digests.add(each)) for key, each in parts]
                self._pending[Item.LOADED, site] = lambda loaded=loaded: [
                    (*names, int(each)) for *names, each in loaded
                ]
        for _, parameter in parameters[:1]:
            if (count := optimizer.state.get(parameter, {}).get("step")) is not None:
                self._pending[Item.STEP_COUNT, name] = self._small(count)
        self.write(stream, step, Moment.UPDATE)

    def after_update(self, stream: StreamWriter, step: int, optimizer: Optimizer, parameters: Parameters) -> None:
        """The names of what the update's probes only number."""
        if self._num_with_state.get(optimizer) != len(optimizer.state):
            self._num_with_state[optimizer] = len(optimizer.state)
            for site, parameter in parameters:
                parts = _parts(optimizer.state.get(parameter, {}))
                self._pending[Item.LAYOUT, site] = [(key, dtype_name(each)) for key, each in parts]
            self.write(stream, step, Moment.END)

    def _small(self, value: object) -> Callable[[], str | None]:
        """None if it is no number, flag or word, nor a few of those."""
        if isinstance(value, Tensor):
            numbers = [self._digests.number(part) for part in plain_parts(value) if part.numel() == 1]
            return lambda: " ".join(repr(read()) for read in numbers) or None
        if isinstance(value, tuple | list) and len(value) <= 8:
            items = list(map(self._small, value))
            return lambda: f"({', '.join(read() or '' for read in items)})"
        if isinstance(value, float):
            return partial(repr, float(value))  # NumPy's would name its type.
        return lambda: str(value)[:80] or None if isinstance(value, int | str | None) else None


def _in_hex(digest: Digest) -> str:
    return f"{int(digest):x}"


def _yes_if_any_differ(pairs: list[tuple[Digest, Digest]]) -> str | None:
    return "yes" if any(int(before) != int(after) for before, after in pairs) else None


def _parts(state: Mapping[str, object]) -> list[tuple[str, Tensor]]:
    return [
        (str(key), part) for key, value in state.items() for each in tensors_in(value) for part in plain_parts(each)
    ]
