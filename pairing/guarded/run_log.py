"""Keeps a guarded job's run folder. Rank 0 writes it, and no trouble with it ever stops a job that has begun."""

import logging
import sys
import time
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from itertools import chain, count
from pathlib import Path

from pairing.config.comparison import Comparison
from pairing.errors import UsageError
from pairing.guarded.options import Folder
from pairing.guarded.user_loop import UserLoop
from pairing.guards.alarms import Alarm, alarm_lines
from pairing.guards.guarded_rules import GuardsChosen
from pairing.hardware.environment import describe_machine
from pairing.probe.keys import Role, WorkloadKind, layer_of
from pairing.record import Event
from pairing.report.outputs import write_outputs
from pairing.store.events import Ended, Started, Step
from pairing.store.folder import Journal, RunFolder, fresh_path
from pairing.store.handshake import Joined
from pairing.store.kinds import RunKind

log = logging.getLogger("pairing")


class RunLog:
    def __init__(self, out: Folder, guards: Sequence[str], loop: UserLoop) -> None:
        group, machine = loop.group, describe_machine(loop.device)
        num_layers = max((layer + 1 for layer in map(layer_of, loop.parameters) if layer is not None), default=0)
        machine.environment["command"] = Path(sys.argv[0]).name or "python"
        place = {"role": Role.SUSPECT, "rank": group.rank, "num_ranks": group.size, "num_layers": num_layers}
        ranks = loop.of_all_ranks(Joined.model_validate(asdict(machine) | place | {"workload": WorkloadKind.SCRIPT}))
        self._journal: Journal | None = None
        self._is_first_rank, self._since = group.rank == 0, time.perf_counter()
        path, problem = _unused(Path(out)) if out else fresh_path(), ""
        if self._is_first_rank:
            try:
                started = Started(job=Comparison(), kind=RunKind.GUARDED)
                self._journal = Journal(RunFolder.create(path.absolute()), started, write_outputs)
            except UsageError as error:
                problem = str(error).removeprefix("--out ")
        self.folder, problem = loop.of_all_ranks((path.absolute(), problem))[0]
        if problem and out:
            raise ValueError(f"out={problem}")
        if problem and self._is_first_rank:
            log.warning("pairing: the alarms are not stored, since there is no run folder: %s", problem)
        self.record([GuardsChosen(guards=tuple(guards)), *ranks])
        self._end_at_exit = weakref.finalize(self, _end_at_exit, self._journal)

    def close(self, error: BaseException | None) -> None:
        if self._end_at_exit.detach():
            _end(self._journal, error)

    def record(self, events: Iterable[Event]) -> None:
        if journal := self._journal:
            for event in events:
                journal.record(event)
            if (ended := journal.state.ended) and ended.cut_short:
                log.warning("pairing: alarms are no longer stored: %s", ended.cut_short)
                self._journal = None

    def record_step(self, step: int, loss: float, alarms: Sequence[Alarm]) -> None:
        """A job that loads an earlier checkpoint repeats steps that are stored already."""
        seconds, self._since = time.perf_counter() - self._since, time.perf_counter()
        for line in alarm_lines(alarms) if self._is_first_rank else ():
            log.warning("pairing: %s. See `pairing status %s`", line, self.folder)
        self.record(alarms)
        if self._journal and step > self._journal.state.training.steps:
            self.record([Step(step=step, losses={Role.SUSPECT: loss}, seconds=seconds)])


def _unused(out: Path) -> Path:
    """A job that starts again may be on other hosts, so it gets a folder of its own, beside the last."""
    paths = chain([out], (out.with_name(f"{out.name}-{number}") for number in count(2)))
    return next(each for each in paths if not RunFolder(each).events_file.exists())


def _end_at_exit(journal: Journal | None) -> None:
    """At a prompt, the last uncaught error has ended nothing."""
    _end(journal, None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))


def _end(journal: Journal | None, error: BaseException | None) -> None:
    """An error's text is left out, since it may hold data. Lightning's for a SIGTERM is a subclass of SystemExit."""
    is_clean = error is None or (type(error) is SystemExit and not error.code)
    if journal:
        journal.record(Ended(cut_short=None if is_clean else f"the script raised {type(error).__name__}"))
