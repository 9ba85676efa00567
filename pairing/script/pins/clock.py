"""In a diagnostic rerun, notes which of the script's own lines read the clock, and can stop it for some of them.

Libraries, and the script's own timers, keep the real one.
"""

import datetime
import sys
import time
from collections.abc import Callable, Container
from functools import partial
from types import ModuleType
from typing import Any

from pairing.probe.callers import is_users, line_of
from pairing.script.lines.line_log import LineLog
from pairing.script.lines.visits import Did

_SECONDS = 1_000_000_000
_CLOCKS = ("time", "monotonic", "perf_counter")


def watch_the_clock(lines: LineLog | None, stopped_for: Container[str]) -> None:
    def read(real: Callable[..., object], stopped: object, *args: object, **kwargs: object) -> object:
        line = line_of(sys._getframe(1))
        if lines:
            lines.note(Did.READ_THE_CLOCK, line)
        return stopped if line in stopped_for else real(*args, **kwargs)

    values = dict.fromkeys(_CLOCKS, float(_SECONDS)) | {f"{name}_ns": _SECONDS * 10**9 for name in _CLOCKS}
    _hand_to_the_user(time, {name: partial(read, getattr(time, name), value) for name, value in values.items()})
    real = datetime.datetime
    readers = {name: partial(read, getattr(real, name), real(2001, 9, 9)) for name in ("now", "today", "utcnow")}
    standing_in = type("StandIn", (type,), {"__instancecheck__": lambda _, value: isinstance(value, real)})
    _hand_to_the_user(
        datetime, {"datetime": standing_in("datetime", (real,), {k: staticmethod(v) for k, v in readers.items()})}
    )


def _hand_to_the_user(module: ModuleType, stand_ins: dict[str, Any]) -> None:
    real = {name: vars(module).pop(name) for name in stand_ins}

    def look_up(name: str) -> Any:
        if name not in real:
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        return (stand_ins if is_users(sys._getframe(1).f_code.co_filename) else real)[name]

    vars(module)["__getattr__"] = look_up
