"""Notices whether any of a script's own code runs in a second thread. It needs only the standard library."""

import sys
import threading
from itertools import count
from types import FrameType

from pairing.probe.callers import is_users, line_that_asked
from pairing.script.launch.observations import Observations, Seen

_MOST_CALLS_LOOKED_AT = 20_000
"""Of all threads together. A library's thread that has made so many without the script's code is left alone."""


def watch_threads(observations: Observations) -> None:
    calls = count()

    def on_call(frame: FrameType, _event: str, _value: object) -> None:
        if is_own := is_users(frame.f_code.co_filename):
            observations.note(Seen.RAN_A_THREAD)
        if is_own or next(calls) > _MOST_CALLS_LOOKED_AT:
            sys.setprofile(None)

    def on_event(event: str, _arguments: object) -> None:
        if event.startswith("_thread.start_") and line_that_asked():
            observations.note(Seen.RAN_A_THREAD)

    threading.setprofile(on_call)
    sys.addaudithook(on_event)
