"""Notes the signals that ask a script to stop. One that handles them exits with status 0, as if it had finished."""

import signal
from collections.abc import Callable
from types import FrameType
from typing import Any

# Schedulers warn with these, but scripts also take them as a cue to save and go on.
_WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)
_STOPS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGXCPU)
_STEPS_TO_HEED_A_WARNING = 2


class _Noting:
    def __init__(self, handler: Callable[..., object], note: Callable[[int], None]) -> None:
        self.handler, self._note = handler, note

    def __call__(self, number: int, frame: FrameType | None) -> object:
        self._note(number)
        return self.handler(number, frame)


class Signals:
    def __init__(self) -> None:
        self._current_step: Callable[[], int] = lambda: 0
        self._received_in: dict[int, int] = {}

    def follow(self, current_step: Callable[[], int]) -> None:
        self._current_step = current_step

    def listen(self) -> None:
        """Wraps each Python handler, out of the script's sight. A signal with none ends the process, which shows."""
        install, look_up = signal.signal, signal.getsignal

        def unwrapped(handler: Any) -> Any:
            return handler.handler if isinstance(handler, _Noting) else handler

        def install_noting(signalnum: int, handler: Any) -> Any:
            is_wanted = callable(handler) and signalnum in (*_STOPS, *_WARNINGS)
            return unwrapped(install(signalnum, _Noting(handler, self._note) if is_wanted else handler))

        vars(signal).update(signal=install_noting, getsignal=lambda signalnum: unwrapped(look_up(signalnum)))
        if callable(interrupt := look_up(signal.SIGINT)):  # A script may catch KeyboardInterrupt.
            install_noting(signal.SIGINT, interrupt)

    def that_stopped_it(self, *, has_planned_end: bool) -> str:
        """For a script that has ended by itself. Had it reached a planned end, Pairing would have ended it."""
        for number, step in list(self._received_in.items()):
            if has_planned_end or number in _STOPS or self._current_step() - step <= _STEPS_TO_HEED_A_WARNING:
                return signal.Signals(number).name
        return ""

    def _note(self, number: int) -> None:
        self._received_in[number] = self._current_step()
