"""In a rerun, notes where threads take turns at a global generator, and can hold one back to see what orders them."""

import re
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterable

from pairing.probe.callers import is_standard
from pairing.script.launch.observations import Hold, Observations, Seen, Turn

_LONGEST_HOLD, _SECONDS_THAT_SHOW_A_WAIT, _POLL_SECONDS = 3, 0.3, 0.01
_WHERE_THREADS_WAIT = re.compile(r"/(threading|queue|selectors)\.py$|/(multiprocessing|concurrent)/")


class Turns:
    def __init__(self, observations: Observations, held: Iterable[Turn]) -> None:
        self._observations, self._held = observations, {each[:4]: each for each in held}
        self._counts: Counter[tuple[str, str]] = Counter()
        self._latest: dict[str, tuple[str, int, str]] = {}
        """By generator: the thread, the number and the line of a draw."""

    def before_draw(self, rank: int, generator: str, line: str) -> None:
        if (thread := threading.current_thread().name).startswith("Dummy-"):  # Autograd's, which its caller waits for.
            return
        self._counts[generator, thread] = number = self._counts[generator, thread] + 1
        if turn := self._held.get((rank, generator, thread, number)):
            self._observations.note(Seen.HELD_BACK, self._hold(turn), *turn)
        latest, self._latest[generator] = self._latest.get(generator), (thread, number, line)
        if latest and latest[0] != thread:
            self._observations.note(Seen.TOOK_A_TURN, *Turn(rank, generator, *latest, thread, line))

    def forget(self) -> None:
        """A forked child has generators of its own."""
        self._latest.clear()
        self._held = {}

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
