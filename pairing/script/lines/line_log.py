"""Traces the script's own statements, in every thread and child, with the variables that each reads and changes."""

import json
import os
import re
import sys
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import count
from types import FrameType, MemberDescriptorType, ModuleType
from typing import Any

from pairing.probe.callers import is_standard, is_users, line_at, line_that_asked
from pairing.script.lines.fingerprints import Fingerprints
from pairing.script.lines.statements import Name, Statement, statements_of
from pairing.script.lines.visits import RETURNED, Did, Kind, visits_file

_MOST_IN_A_STEP, _MOST_VISITS = 500, 200_000
"""Visits of one statement, and of all in one process."""
_COMPREHENSIONS = {"<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>"}
_PASS_MESSAGES = re.compile(r"/(queue|threading)\.py$|/(multiprocessing|concurrent)/")
_HANDOVERS = dict.fromkeys(("get", "wait", "join", "result", "recv", "next", "as_completed"), Did.WAITED) | {
    "put": Did.SENT,
    "send": Did.SENT,
}
_Trace = Callable[[FrameType, str, Any], Any]


@dataclass(eq=False)
class _Call:
    """Of one of the script's own functions, and its visit that is under way."""

    caller: int | None
    statement: Statement | None = None
    number: int | None = None
    """None if the visit is not logged."""
    before: dict[str, tuple[int, str]] = field(default_factory=dict)
    """The id and the fingerprint of each variable that it reads."""
    targets: dict[str, object] = field(default_factory=dict)
    """Of `if a: b = c` on one line, which may assign nothing: the values of its targets before it."""
    noted: set[tuple[object, ...]] = field(default_factory=set)


class _Stack(threading.local):
    def __init__(self) -> None:
        self.calls: list[_Call] = []


class LineLog:
    def __init__(self, folder: str) -> None:
        self.fingerprints = Fingerprints(folder)
        self.step: Callable[[], int | None] = lambda: 0
        """It gives None for a step that is of no interest."""
        self.is_in_a_kernel: Callable[[], bool] = lambda: False
        self._folder, self._stack, self._numbers, self._latest = folder, _Stack(), count(), -1
        self._counts: Counter[tuple[Statement, int]] = Counter()
        self._open()
        os.register_at_fork(after_in_child=self._after_fork)
        sys.addaudithook(self._audit)
        threading.settrace(self._on_call)
        sys.settrace(self._on_call)

    @property
    def visit(self) -> int | None:
        """The innermost that is under way in this thread."""
        return self._stack.calls[-1].number if self._stack.calls else None

    def note(self, what: Did, *values: object, then: Callable[[], object] | None = None) -> None:
        """Once in a visit. `then` gives one more value, which costs too much to work out each time."""
        if self.visit is not None and (what, *values) not in (noted := self._stack.calls[-1].noted):
            noted.add((what, *values))
            self._write(what, self.visit, *values, *([then()] if then else []))

    def note_seed(self, generator: str, state: object) -> None:
        if self.visit is None:
            self._write("library seed", self._latest, generator, state)
        else:
            self.note(Did.SEEDED, generator, state)

    def _open(self) -> None:
        self._descriptor = os.open(visits_file(self._folder, os.getpid()), os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def _after_fork(self) -> None:
        """The parent's calls stay on the stack, but a child does not return to them."""
        self._open()
        self._write("forked", os.getppid())
        self._counts.clear()
        self._stack.calls.append(_Call(None))

    def _write(self, *entry: object) -> None:
        """Unbuffered, since a process may be killed or forked at any time."""
        os.write(self._descriptor, json.dumps(entry).encode() + b"\n")

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        is_a_read = event == "open" and not arguments[2] & os.O_WRONLY
        if (is_a_read or event in ("os.listdir", "os.scandir")) and line_that_asked():
            self.note(Did.READ_A_FILE if is_a_read else Did.LISTED)

    def _on_call(self, frame: FrameType, _event: str, _value: object) -> _Trace | None:
        """Also when a generator resumes."""
        if (treatment := _treatment_of(frame.f_code.co_filename, frame.f_code.co_name)) is None:
            return None
        if isinstance(treatment, Did):
            self.note(treatment)
            return None
        if self.is_in_a_kernel():
            return None
        self._stack.calls.append(call := _Call(self.visit))

        def on_event(frame: FrameType, event: str, value: object) -> _Trace:
            if event == "line" and (statement := treatment.get(frame.f_lineno)) not in (None, call.statement):
                with suppress(Exception):  # A proxy may raise when it is looked at. That must not fail the script.
                    self._end(call, frame)
                with suppress(Exception):
                    self._begin(call, frame, statement)
            elif event == "return":
                with suppress(Exception):
                    self._end(call, frame, value)
                if self._stack.calls and self._stack.calls[-1] is call:
                    self._stack.calls.pop()
            return on_event

        return on_event

    def _begin(self, call: _Call, frame: FrameType, statement: Statement) -> None:
        previous, call.statement, call.number = call.number, statement, None
        if (step := self.step()) is None or self._latest >= _MOST_VISITS:
            return
        self._counts[statement, step] += 1
        if self._counts[statement, step] > _MOST_IN_A_STEP:
            return
        values = dict(filter(None, (_look_up(frame, name) for name in statement.reads)))
        reads = {name: read for name, value in values.items() if (read := self.fingerprints.of(value))}
        call.number = self._latest = next(self._numbers)
        call.before, call.noted = {name: (id(values[name]), reads[name].fingerprint) for name in reads}, set()
        place = threading.current_thread().name, step, line_at(frame.f_code.co_filename, statement.line)
        self._write("begin", call.number, *place, call.caller, previous, list(statement.calls), reads)
        if statement.is_a_branch:
            self.note(Did.BRANCHED)
            call.targets = dict(filter(None, (_look_up(frame, name) for name in statement.assigns)))

    def _end(self, call: _Call, frame: FrameType, returned: object = None) -> None:
        if call.number is None or not (statement := call.statement):
            return
        values = dict(filter(None, (_look_up(frame, name) for name in (*statement.reads, *statement.assigns))))
        assigned, targets, call.targets = {".".join(name) for name in statement.assigns}, call.targets, {}
        for name in (name for name in targets if values.get(name) is targets[name] and name not in call.before):
            values.pop(name, None)
        writes, given = {}, " ".join(fingerprint for _, fingerprint in call.before.values())
        is_a_setup_call = not (assigned or returned is not None or self.step()) and self._counts[statement, 0] == 1
        for name, value in (values if returned is None else values | {RETURNED: returned}).items():
            was, before = call.before.get(name, (None, ""))
            if name in assigned or not before.startswith(Kind.OPAQUE):
                self.fingerprints.note_new(value, given)
            elif is_a_setup_call and any(each.startswith(f"{name}.") for each in statement.calls):
                self.fingerprints.note_call(value, given)
            if (now := self.fingerprints.of(value)) and (now.fingerprint != before or name in assigned):
                writes[name] = now.fingerprint
                if was == id(value) and now.fingerprint != before:
                    self.fingerprints.note_change(value, call.number)
        for _, owner in filter(None, (_look_up(frame, name[:-1]) for name in statement.assigns if name[1:])):
            self.fingerprints.note_change(owner, call.number)
        if writes:
            self._write("end", call.number, writes)


@cache
def _treatment_of(file: str, function: str) -> dict[int, Statement] | Did | None:
    """A function of the script's own is traced, and one that hands something over between threads is noted."""
    if is_users(file):
        return None if function in _COMPREHENSIONS else statements_of(file) or None
    return _HANDOVERS.get(function) if is_standard(file) and _PASS_MESSAGES.search(file) else None


def _look_up(frame: FrameType, name: Name) -> tuple[str, object] | None:
    """It runs none of the script's code. So it stops at a method or a property, and gives its owner."""
    scope = next((each for each in (frame.f_locals, frame.f_globals) if name[0] in each), None)
    if scope is None:
        return None
    value, length = scope[name[0]], 1
    for attribute in name[1:]:
        own = _attributes_of(value)
        holders = own, own.get("_parameters", ()), own.get("_buffers", ()), own.get("_modules", ())
        if (holder := next((each for each in holders if attribute in each), None)) is None:
            break
        value, length = holder[attribute], length + 1
    return None if isinstance(value, ModuleType) else (".".join(name[:length]), value)


def _attributes_of(value: object) -> Any:
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        slots = ((name, each) for name, each in vars(type(value)).items() if isinstance(each, MemberDescriptorType))
        return {name: each for name, slot in slots for each in _filled(slot, value)}


def _filled(slot: MemberDescriptorType, owner: object) -> list[object]:
    try:
        return [slot.__get__(owner)]
    except AttributeError:
        return []
