"""In a rerun, notes where threads take turns at a global generator, and can hold one back to see what orders them."""

import queue
import re
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from pairing.probe.callers import is_standard, is_users
from pairing.script.launch.observations import Hold, Observations, Seen, Turn

_LONGEST_HOLD, _SECONDS_THAT_SHOW_A_WAIT, _POLL_SECONDS = 3, 0.3, 0.01
_WHERE_THREADS_WAIT = re.compile(r"/(threading|queue|selectors)\.py$|/(multiprocessing|concurrent)/")


class _Lock:
    def __init__(self, real: Any, before_it_is_taken: Callable[[], None]) -> None:
        self._real, self._before = real, before_it_is_taken

    def acquire(self, *args: Any, **kwargs: Any) -> Any:
        self._before()
        return self._real.acquire(*args, **kwargs)

    __enter__ = acquire

    def __exit__(self, *_: object) -> None:
        self._real.release()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


class Turns:
    def __init__(self, observations: Observations, held: Iterable[Turn], rank: Callable[[], int]) -> None:
        self._observations, self._held, self._rank = observations, list(held), rank
        self._is_holding = False
        if self._held:
            self._hold_before_locks()
            vars(queue)["SimpleQueue"] = vars(queue)[
                "_PySimpleQueue"
            ]  # A thread that waits in C code does not show it.
        self._counts: Counter[tuple[str, str]] = Counter()
        self._latest: dict[str, tuple[str, int, str]] = {}
        """By generator: the thread, the number and the line of a draw."""

    def before_draw(self, generator: str, line: str) -> None:
        if (thread := threading.current_thread().name).startswith("Dummy-"):  # Autograd's, which its caller waits for.
            return
        self._hold_if_next(generator)
        self._counts[generator, thread] = number = self._counts[generator, thread] + 1
        latest, self._latest[generator] = self._latest.get(generator), (thread, number, line)
        if latest and latest[0] != thread:
            self._observations.note(Seen.TOOK_A_TURN, *Turn(self._rank(), generator, *latest, thread, line))

    def forget(self) -> None:
        """A forked child has generators of its own."""
        self._latest.clear()
        self._held = []

    def _hold_if_next(self, generator: str | None = None) -> None:
        """One at a time, since two that wait for each other keep their order. One change of order is enough."""
        thread = threading.current_thread().name
        for turn in self._held:
            is_next = (turn.rank, turn.thread, turn.number - 1) == (
                self._rank(),
                thread,
                self._counts[turn.generator, thread],
            )
            if is_next and generator in (None, turn.generator) and not self._is_holding:
                self._is_holding = True
                self._observations.note(Seen.HELD_BACK, hold := self._hold(turn), *turn)
                self._held = [] if hold is Hold.OVERTAKEN else [each for each in self._held if each != turn]
                self._is_holding = False
                return

    def _hold_before_locks(self) -> None:
        """A lock around a draw orders nothing, but no thread could overtake one that is held inside it."""

        def holding(real: Callable[[], Any]) -> Callable[[], Any]:
            def make() -> Any:
                return _Lock(real(), self._hold_if_next) if is_users(sys._getframe(1).f_code.co_filename) else real()

            return make

        vars(threading).update(Lock=holding(threading.Lock), RLock=holding(threading.RLock))

    def _hold(self, turn: Turn) -> Hold:
        latest, began = self._latest.get(turn.generator), time.monotonic()
        last_busy = began
        while (now := time.monotonic()) < began + _LONGEST_HOLD:
            is_overtaken = self._latest.get(turn.generator) != latest
            time.sleep(_POLL_SECONDS)  # Also for the other's draw, which comes just after it is noted.
            if is_overtaken:
                return Hold.OVERTAKEN
            if not _is_waiting(turn.next_thread):
                last_busy = now
            elif now > last_busy + _SECONDS_THAT_SHOW_A_WAIT:
                return Hold.AWAITED
        return Hold.IGNORED


def _is_waiting(name: str) -> bool:
    """One that has not begun waits for the main thread to start it."""
    thread = next((each for each in threading.enumerate() if each.name == name), threading.main_thread())
    if thread is threading.current_thread() or not (frame := sys._current_frames().get(thread.ident or 0)):
        return True
    return is_standard(file := frame.f_code.co_filename) and bool(_WHERE_THREADS_WAIT.search(file))
