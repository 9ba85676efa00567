"""A run in progress: each event goes to the run folder, to the state, and to whoever is watching."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np

from pairing.compare.mismatch import Mismatch
from pairing.errors import file_errors
from pairing.store.events import Ended, Event, Resumed, Started
from pairing.store.folder import RunFolder
from pairing.store.state import RunState

Watcher = Callable[[Event], None]


class Journal:
    def __init__(self, folder: RunFolder, start: Started | RunState, result_of: Callable[[RunState], str]) -> None:
        """Begins a new run, or resumes the one whose state was read from the folder."""
        self.folder, self._result_of = folder, result_of
        self.state = RunState(start) if isinstance(start, Started) else start
        self.watchers: list[Watcher] = []
        self._alive = ExitStack()
        with file_errors(f"--out {folder.path}"):
            self._alive.enter_context(folder.in_use())
            if isinstance(start, RunState):
                folder.reopen()
                start.apply(resumed := Resumed())
            folder.append(start if isinstance(start, Started) else resumed)

    def record(self, event: Event, sample: Mapping[str, "np.ndarray[Any, Any]"] | None = None) -> None:
        if self.state.ended:
            return
        try:
            self.folder.append(event)
            if sample and isinstance(event, Mismatch):
                self.folder.add_sample(event, sample)
        except OSError as error:
            # What was found still counts, but a run without a record must not pass.
            if not isinstance(event, Ended):
                self._announce(event)
            event = Ended(cut_short=f"cannot write to {self.folder.path} ({error.strerror})")
        self._announce(event)
        if isinstance(event, Ended):
            self._write_result()
            self._alive.close()

    def _announce(self, event: Event) -> None:
        self.state.apply(event)
        for watcher in self.watchers:
            watcher(event)

    def _write_result(self) -> None:
        try:
            self.folder.write("result.json", self._result_of(self.state).encode())
        except OSError as error:
            self.state.apply(Ended(cut_short=f"cannot write to {self.folder.path} ({error.strerror})"))
