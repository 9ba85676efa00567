"""Notes a script's state in each step: generators, optimizer settings and state, the loss scale, and buffers."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor, nn
from torch.optim import Optimizer

from pairing.compare.recorded_state import Item, Moment
from pairing.probe.digest import Digest, Digests
from pairing.probe.keys import CallKind
from pairing.probe.parts import digest_of_live, plain_parts, tensors_in
from pairing.probe.tensors import dtype_name
from pairing.script.probes.generators import generator_states
from pairing.script.probes.module_calls import Entered
from pairing.script.probes.names import Names
from pairing.script.probes.observer import Observer, Parameters
from pairing.script.probes.replicas import ddp_wrappers, equalize_buffers, replica_groups
from pairing.script.probes.state_log import StateLog
from pairing.script.probes.step_clock import StepClock
from pairing.script.probes.traffic import Traffic


class StepSampler(Observer):
    def __init__(
        self, log: StateLog, names: Names, clock: StepClock, digests: Digests, traffic: Traffic, equalized: list[str]
    ) -> None:
        self._log, self._names, self._clock, self._digests = log, names, clock, digests
        self._traffic, self._equalized = traffic, equalized
        self._num_with_state: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
        self._before_recomputing: dict[str, tuple[nn.Module, str, Digest]] = {}
        self._rewritten: dict[str, list[tuple[Digest, Digest]]] = defaultdict(list)
        self._wrappers: WeakSet[nn.parallel.DistributedDataParallel] = WeakSet()
        self._is_open, self._started, self._collectives = False, 0, traffic.count()

    def on_open(self) -> None:
        self._is_open = True
        self._write(0, Moment.END)

    def on_call(self, entered: Entered, arguments: object, is_outermost: bool) -> None:
        if entered.call is CallKind.RECOMPUTATION and (module := entered.module) is not None:
            for name, buffer in module._buffers.items():
                if buffer is not None:
                    entry = module, name, digest_of_live(self._digests, [buffer])
                    self._before_recomputing.setdefault(self._names.of_buffer(module, name), entry)
        elif is_outermost and entered.call is CallKind.TRAINING and self._is_open:
            self._start_training(max(self._clock.step, 1))

    def after_backward(self) -> None:
        while self._before_recomputing:
            site, (module, name, before) = self._before_recomputing.popitem()
            self._rewritten[site].append((before, digest_of_live(self._digests, [module._buffers.get(name)])))

    def before_update(self, optimizer: Optimizer, parameters: Parameters) -> None:
        if (clock := self._clock).has_computed:
            return
        name, note = clock.name_of(optimizer), self._log.note
        for number, group in enumerate(optimizer.param_groups):
            for key in (key for key in group if key not in ("params", "param_names")):
                note(
                    Item.SETTING, f"{name}'s {key}" + (f" in group {number}" if number else ""), self._small(group[key])
                )
        note(Item.LOSS_SCALE, "the loss scale", lambda: repr(clock.last_scale) if clock.last_scale else None)
        if optimizer not in self._num_with_state:  # What it holds before its first step was loaded.
            self._num_with_state[optimizer] = -1
            self._wrappers = WeakSet(ddp_wrappers(self._names))
            is_isolated = self._traffic.count() == self._collectives
            for (item, site), groups in replica_groups(self._names, parameters, is_isolated=is_isolated).items():
                note(item, site, groups)
            for site, parameter in parameters:
                parts = _parts(optimizer.state.get(parameter, {}))
                loaded = [(key, dtype_name(each), self._digests.add(each)) for key, each in parts]
                note(Item.LOADED, site, partial(_delivered, loaded))
        for wrapper in self._wrappers:
            note(Item.BUCKETS, "DDP", "rebuilt" if wrapper._has_rebuilt_buckets else "as first built")
        if parameters and (count := optimizer.state.get(parameters[0][1], {}).get("step")) is not None:
            note(Item.STEP_COUNT, name, self._small(count))
        self._write(clock.step, Moment.UPDATE)

    def after_update(self, optimizer: Optimizer, parameters: Parameters) -> None:
        """The names of what the update's probes only number."""
        if self._num_with_state.get(optimizer) != len(optimizer.state):
            self._num_with_state[optimizer] = len(optimizer.state)
            for site, parameter in parameters:
                parts = _parts(optimizer.state.get(parameter, {}))
                self._log.note(Item.LAYOUT, site, [(key, dtype_name(each)) for key, each in parts])
            self._write(self._clock.step, Moment.END)

    def before_close(self, has_finished: bool) -> None:
        self._write(self._clock.step, Moment.END)

    def _start_training(self, step: int) -> None:
        if step > self._started:
            if self._equalized and step > 1:
                equalize_buffers(self._names, self._equalized)
            self._started, self._collectives = step, self._traffic.count()
            for name, buffer in self._names.buffers().items():
                self._log.note(Item.BUFFER, name, partial(_in_hex, digest_of_live(self._digests, [buffer])))
            self._write(step, Moment.START)

    def _write(self, step: int, moment: Moment) -> None:
        for name, state in generator_states().items():
            self._log.note(Item.GENERATOR, name, state)
        for site, pairs in self._rewritten.items():
            self._log.note(Item.REWRITTEN, site, partial(_yes_if_any_differ, pairs))
        self._rewritten.clear()
        self._log.write(step, moment)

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


def _delivered(loaded: list[tuple[str, str, Digest]]) -> list[tuple[str, str, int]]:
    return [(name, dtype, int(digest)) for name, dtype, digest in loaded]


def _in_hex(digest: Digest) -> str:
    return f"{int(digest):x}"


def _yes_if_any_differ(pairs: list[tuple[Digest, Digest]]) -> str | None:
    return "yes" if any(int(before) != int(after) for before, after in pairs) else None


def _parts(state: Mapping[str, object]) -> list[tuple[str, Tensor]]:
    return [
        (str(key), part) for key, value in state.items() for each in tensors_in(value) for part in plain_parts(each)
    ]
