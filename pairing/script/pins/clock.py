"""In a diagnostic rerun, finds the lines that seed a generator from the clock, and can stop the clock for those.

Libraries, and the script's own timers, keep the real one.
"""

import datetime
import linecache
import re
import sys
import time
from collections.abc import Callable
from functools import lru_cache, partial
from types import ModuleType
from typing import Any

from pairing.probe.callers import is_users, line_of
from pairing.script.launch.observations import Observations, Seen

_SECONDS = 1_000_000_000
_CLOCKS = ("time", "monotonic", "perf_counter")
_SEEDING = re.compile(r"seed|rng|randomstate|random\.random\(.*\w", re.IGNORECASE)


def watch_the_clock(observations: Observations, *, is_stopped: bool) -> None:
    def read(real: Callable[..., object], stopped: object, *args: object, **kwargs: object) -> object:
        caller = sys._getframe(1)
        if _feeds_a_seed(caller.f_code.co_filename, caller.f_lineno, caller.f_code.co_name):
            observations.note(Seen.SEEDED_BY_CLOCK, line_of(caller))
            if is_stopped:
                return stopped
        return real(*args, **kwargs)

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


@lru_cache(maxsize=1024)
def _feeds_a_seed(file: str, number: int, function: str) -> bool:
    """A number carries no sign of having come from the clock, so only the source can tell.

    The line speaks of a seed, or one that does uses what it assigns or returns.
    """
    text = linecache.getline(file, number)
    names = [function] if text.lstrip().startswith("return") else re.findall(r"(\w+)\s*=(?!=)", text)
    seeding = [line for line in linecache.getlines(file) if _SEEDING.search(line)]
    return text in seeding or any(re.search(rf"\b{name}\b", line) for name in names for line in seeding)
