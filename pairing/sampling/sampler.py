"""Checks chosen calls of a rank's kernels, in the steps that it is told to. Other steps run with no hook at all."""

import ctypes
import random
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from pairing.hardware.gpus import is_capturing, spare_bytes
from pairing.operators.overrides import Kernel, KernelOverrides, operators_with_kernels
from pairing.operators.rows import Axis
from pairing.probe.callers import users_line
from pairing.probe.digest import Combined, Digests
from pairing.probe.dispatch import draws
from pairing.probe.keys import Phase
from pairing.probe.tensors import unobserved
from pairing.sampling.kept_call import KeptCall, SavedCall, num_entries, one_entry, rotated, span_bytes, why_unchecked
from pairing.sampling.kernel_table import KernelKey, KernelRecord, KernelTable
from pairing.sampling.routes import Route
from pairing.sampling.stopwatch import Reading, Stopwatch

MAX_HELD_BYTES = 1 << 30
"""Of copies and second results, for each rank. On a GPU it is also at most half of what the job has never needed."""
_REROUTE_EVERY = 3
_REPEATS_OF_A_SMALL_CALL, _SMALL_BYTES = 8, 1 << 18
_SECONDS_FOR_A_CALL = 5e-6
"""What torch takes to hand a call to Python and back, which no clock in Python can see."""
_TENSORS_IN_A_KEY = 3
_LIBC = ctypes.CDLL(None)
Calls = Literal["first", "all"]


class Whence(NamedTuple):
    """Of a checked call."""

    phase: Phase
    source: str | None
    device: torch.device
    core: int | None


class Listener(Protocol):
    def wants_a_sample(self, is_the_first: bool) -> bool: ...
    def on_sample(self, sample: SavedCall, whence: Whence) -> None: ...
    def on_difference(self, route: Route, call: KeptCall, whence: Whence) -> None: ...
    def on_error(self, error: Exception) -> None: ...


@dataclass
class _Survey:
    """Of one step in which every kernel is timed."""

    whole: Callable[[], Reading]
    calls: dict[tuple[KernelKey, Phase], list[Reading]] = field(default_factory=lambda: defaultdict(list))
    unchecked: dict[str, list[Reading]] = field(default_factory=lambda: defaultdict(list))


class Sampler:
    def __init__(self, device: torch.device, digests: Digests, stopwatch: Stopwatch, listener: Listener) -> None:
        self._device, self._digests, self._stopwatch, self._listener = device, digests, stopwatch, listener
        self._rng = random.Random()
        self.table = KernelTable(self._rng)
        self.runs: Counter[Route] = Counter()
        self.checkable_share, self.checked_seconds = 0.0, 0.0
        self.unchecked: list[str] = []
        """The operators that took the most time of those that cannot be checked, each with the reason."""
        self.is_updating = False
        self._unbudgeted: Calls | None = None
        self._muted: set[tuple[str, Route]] = set()
        self._overrides = KernelOverrides(device.type, self._on_call)
        self._thread, self._lock = threading.get_ident(), threading.Lock()
        self._survey: _Survey | None = None
        self._plan: dict[KernelKey, set[int]] = {}
        self._calls: Counter[KernelKey] = Counter()
        self._timings: list[tuple[KernelRecord, Reading, Reading, Reading]] = []
        self._hook_seconds, self._room = 0.0, 0

    def mute(self, operator: str, *routes: Route) -> None:
        """With `repeat`, the operator is left alone altogether."""
        self._muted |= {(operator, route) for route in routes}
        self._overrides.wrap([each for each in self._overrides.wrapped if not self._is_muted(each, Route.REPEAT)])

    def begin_survey(self) -> None:
        operators = operators_with_kernels(self._device.type)
        self._begin([each for each in operators if not self._is_muted(each, Route.REPEAT)])
        self._survey = _Survey(self._stopwatch.start(self._device, time.thread_time))

    def begin_checks(self, seconds: float, focus: str = "") -> None:
        """A `focus` is an operator or a phase. It gets all of the time, if the rank has such a kernel."""
        kernels = {
            key: each for key, each in self.table.kernels.items() if not self._is_muted(key.operator, Route.REPEAT)
        }
        in_focus = {key for key, each in kernels.items() if focus in (str(key.operator), each.phase)}
        self._plan = self.table.plan(seconds, (in_focus or kernels).__contains__)
        self._begin({key.operator for key in self._plan})

    def begin_unbudgeted(self, calls: Calls, is_wanted: Callable[[str], bool]) -> None:
        """Checks each distinct kernel of those operators by another route, and perhaps repeats every call too."""
        self._unbudgeted, kind = calls, self._device.type
        self._begin([x for x in operators_with_kernels(kind) if is_wanted(str(x)) and not why_unchecked(x, kind)])

    def finish(self) -> float:
        """Waits for the device, and reports what was found. Returns the seconds that the checks took from the job."""
        survey, timings = self._survey, self._timings
        self.stand_down()
        whole = survey and survey.whole()
        self._stopwatch.wait()
        if survey and whole:
            self._learn(survey, whole() - self._hook_seconds)
        seconds = self._hook_seconds
        for record, before, kernel, after in timings:
            record.check_seconds = before() + after()
            seconds, self.checked_seconds = seconds + record.check_seconds, self.checked_seconds + kernel()
        return seconds

    def stand_down(self) -> None:
        self._survey, self._plan, self._timings, self._unbudgeted = None, {}, [], None
        self._overrides.wrap(())

    def _begin(self, operators: Collection[Any]) -> None:
        self._thread, self._hook_seconds = threading.get_ident(), 0.0
        self._calls.clear()
        self._room = (
            MAX_HELD_BYTES if self._device.type == "cpu" else min(MAX_HELD_BYTES, spare_bytes(self._device) // 2)
        )
        self._overrides.wrap(operators)

    def _is_muted(self, operator: Any, route: Route) -> bool:
        return bool(self._muted) and (str(operator), route) in self._muted

    def _learn(self, survey: _Survey, step_seconds: float) -> None:
        self.table.keep_only(key for key, _ in survey.calls)
        totals = {place: sum(each() for each in readings) for place, readings in survey.calls.items()}
        calls = Counter[KernelKey]()
        for (key, phase), readings in survey.calls.items():
            calls[key] += len(readings)
            self.table.note(key, phase, calls[key], totals[key, phase] / len(readings))
        checkable = sum(totals.values())
        self.checkable_share = checkable / max(step_seconds, checkable, 1e-9)
        unchecked = Counter({name: sum(each() for each in readings) for name, readings in survey.unchecked.items()})
        self.unchecked = [name for name, _ in unchecked.most_common(5)]

    def _on_call(self, operator: Any, kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The kernel runs exactly once on the job's own tensors, whatever goes wrong around it."""
        if threading.get_ident() != self._thread and torch._C._current_graph_task_id() < 0:
            self._overrides.keep(operator)
            return kernel(*args, **kwargs)
        is_on = self._survey or self._plan or self._unbudgeted
        if not (is_on and self._lock.acquire(blocking=False)):  # One kernel may call another.
            self._hook_seconds += _SECONDS_FOR_A_CALL if self._survey else 0
            return kernel(*args, **kwargs)
        try:
            afterwards = self._guarded(self._before, operator, kernel, args, kwargs)
            result = kernel(*args, **kwargs)
            if afterwards:
                self._guarded(afterwards, result)
            return result
        finally:
            self._lock.release()

    def _guarded(self, action: Callable[..., Any], *args: Any) -> Any:
        try:
            return action(*args)
        except (torch.OutOfMemoryError, MemoryError):
            self._room = 0
        except Exception as error:
            self._listener.on_error(error)
        return None

    def _before(
        self, operator: Any, kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Callable[[Any], object] | None:
        began = time.perf_counter()
        with unobserved():
            tensors = [each for value in args for each in _first_of(value) if isinstance(each, Tensor)]
            device = next((each.device for each in tensors if each.device.type == self._device.type), None)
            if not device or is_capturing(device) or not tensors[0].numel():
                return None
            sizes = (tuple(size.bit_length() for size in each.shape) for each in tensors[:_TENSORS_IN_A_KEY])
            key = KernelKey(operator, tensors[0].dtype, device, tuple(sizes))
            turn, self._calls[key] = self._calls[key], self._calls[key] + 1
            self._hook_seconds += time.perf_counter() - began + _SECONDS_FOR_A_CALL
            if self._survey:
                return self._time(self._survey, key, device, tensors, draws(operator, args, kwargs))
            if key not in self.table.kernels:
                self.table.note(key, self._phase())
            is_chosen = self._unbudgeted == "all" or turn in ((0,) if self._unbudgeted else self._plan.get(key, ()))
            return self._keep(key, device, kernel, args, kwargs) if is_chosen and key in self.table.kernels else None

    def _phase(self) -> Phase:
        if torch._C._current_graph_task_id() >= 0:
            return Phase.BACKWARD
        return Phase.UPDATE if self.is_updating else Phase.FORWARD

    def _time(
        self, survey: _Survey, key: KernelKey, device: torch.device, tensors: list[Tensor], is_random: bool
    ) -> Callable[[Any], object]:
        why = "it draws random numbers" if is_random else why_unchecked(key.operator, device.type)
        if not why and 2 * sum(map(span_bytes, tensors)) > self._room:
            why = "its tensors are too large to copy"
        readings = survey.unchecked[f"{key.operator} ({why})"] if why else survey.calls[key, self._phase()]
        stop = self._stopwatch.start(device, time.thread_time)
        return lambda _: readings.append(stop())

    def _keep(
        self, key: KernelKey, device: torch.device, kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Callable[[Any], object] | None:
        """Of an optimizer's kernel, only one parameter's entries."""
        stop, record = self._stopwatch.start(device), self.table.kernels[key]
        record.entries = (length := num_entries(key.operator, args)) or 1
        narrow = partial(one_entry, index=self._rng.randrange(record.entries), length=length)
        call = KeptCall(key.operator, kernel, narrow(args), kwargs)
        size = 2 * sum(map(span_bytes, call.inputs))
        if self._unbudgeted == "all" and 2 * size > self._room:
            self._digests.wait()  # That frees the earlier calls' copies.
        if not call.can_repeat or size > self._room:
            return None
        call.copy_inputs()
        core = _LIBC.sched_getcpu() if device.type == "cpu" else None
        whence = Whence(self._phase(), users_line(), device, core)
        before, stop = stop(), self._stopwatch.start(device, time.thread_time)

        def afterwards(result: Any) -> None:
            of_the_kernel, stop_after = stop(), self._stopwatch.start(device)
            with unobserved():
                self._check(call, record, call.outputs_in(narrow(result)), whence, size)
            self._timings.append((record, before, lambda: of_the_kernel() / record.entries, stop_after()))

        return afterwards

    def _check(self, call: KeptCall, record: KernelRecord, outputs: list[Tensor], whence: Whence, size: int) -> None:
        if not outputs or size + 2 * sum(each.nbytes for each in outputs) > self._room:
            return
        is_rerouted = not record.checks if self._unbudgeted else record.checks % _REROUTE_EVERY == 0
        rotation = self._reroute(call, record, outputs, whence) if is_rerouted else None
        times, record.checks, self._room = record.repeats, record.checks + 1, self._room - size
        if self._unbudgeted == "all":
            times = _REPEATS_OF_A_SMALL_CALL if size < _SMALL_BYTES else 2
        if rotation:
            self._run_again(call, outputs, whence, rotation)
        if not rotation or times > 1:
            self._run_again(call, outputs, whence, times=times)
        self._digests.then(lambda: setattr(self, "_room", self._room + size))

    def _run_again(
        self, call: KeptCall, outputs: list[Tensor], whence: Whence, rotation: Axis | None = None, times: int = 1
    ) -> None:
        route = Route.SHUFFLE if rotation else Route.REPEAT
        try:
            again = [self._digest_of(call.outputs_in(*call.run(rotation))) for _ in range(times)]
        except RuntimeError as error:  # Its arguments may not fit one entry, or rotated rows.
            if isinstance(error, torch.OutOfMemoryError):
                raise
            self._muted.add((call.call.name, route))
            return
        first = self._digest_of(map(rotated, outputs, rotation.outputs) if rotation else outputs)

        def compare() -> None:
            self.runs[route] += 1
            if any(int(each) != int(first) for each in again):
                self._listener.on_difference(route, call, whence)

        self._digests.then(compare)

    def _digest_of(self, outputs: Iterable[Tensor]) -> Combined:
        digest = Combined(map(self._digests.add, outputs))
        self._digests.launch()
        return digest

    def _reroute(self, call: KeptCall, record: KernelRecord, outputs: list[Tensor], whence: Whence) -> Axis | None:
        """Hands over a few rows to be judged in float64, and gives the axis to rotate: the innermost, then others."""
        axes = call.axes(outputs)
        is_judged = outputs[0].is_floating_point() and not self._is_muted(call.operator, Route.FLOAT64)
        is_wanted = is_judged and self._listener.wants_a_sample(not record.checks)
        if is_wanted and (sample := call.few_rows(outputs, axes, self._rng)):
            self._digests.number(outputs[0].new_zeros(()))  # So that its copies to the host are waited for.
            self._digests.then(partial(self._listener.on_sample, sample, whence))
        if not axes or self._is_muted(call.operator, Route.SHUFFLE):
            return None
        return axes[-1 - record.checks // _REROUTE_EVERY % len(axes)]


def _first_of(value: object) -> list[object]:
    return value[:1] if isinstance(value, list) else [value]
