"""The visits of one logged rerun, and which of them made the value that another read."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from pairing.compare.generator_states import PYTHON
from pairing.script.launch.runner import Outcome
from pairing.script.lines.visits import MAIN_THREAD, Did, Process, Visit, read_visits


class VisitIndex:
    """The main thread of a rank takes the same steps in every run. Other threads and processes share out their work."""

    def __init__(self, outcome: Outcome, rank: int) -> None:
        self.processes = read_visits(outcome.folder)
        self.all = [visit for process in self.processes.values() for visit in process.visits.values()]
        ranks = {each.process: probed for each in self.all for probed, *_ in each.noted(Did.PROBED)}
        first = next(iter(self.processes), 0)
        self.process = next((pid for pid in ranks if ranks[pid] == rank), first)
        self.main = [each for each in self.all if self.is_main(each)]
        self.helpers = [each for each in self.all if ranks.get(each.process, rank) == rank and not self.is_main(each)]
        self.by_place = {(each.step, each.line, each.repetition): each for each in self.main}
        self.next_lines = {each.previous: each.line for each in self.main}
        self.most_visits: Counter[str] = Counter(each.line for each in self.helpers)
        self._children: dict[tuple[int, int | None], list[Visit]] = defaultdict(list)
        self._by_fingerprint: dict[str, list[Visit]] = defaultdict(list)
        self._by_name: dict[str, list[Visit]] = defaultdict(list)
        for visit in self.all:
            self._children[visit.process, visit.caller].append(visit)
            for name, fingerprint in visit.writes.items():
                self._by_fingerprint[fingerprint].append(visit)
                self._by_name[name].append(visit)

    def is_main(self, visit: Visit) -> bool:
        return (visit.process, visit.thread) == (self.process, MAIN_THREAD)

    def numbered(self, number: int | None, pid: int | None = None) -> Visit | None:
        """A forked child also knows the visits of its parent."""
        if number is None or not (process := self.processes.get(pid or self.process)):
            return None
        return process.visits.get(number) or (
            self.numbered(number, process.forked_from) if process.forked_from else None
        )

    def at_probe(self, rank: int, step: int, ordinal: int) -> Visit | None:
        return next((each for each in self.all if (rank, step, ordinal) in each.noted(Did.PROBED)), None)

    def last_at(self, line: str) -> Visit | None:
        return next((each for each in reversed(self.all) if each.line == line), None)

    def called_by(self, visit: Visit) -> list[Visit]:
        return self._children[visit.process, visit.number]

    def before_in_its_call(self, visit: Visit) -> Iterator[Visit]:
        while earlier := self.numbered(visit.previous, visit.process):
            yield (visit := earlier)

    def writers(self, visit: Visit, name: str) -> list[Visit]:
        """Those that changed it in place, and the one that gave it its value, under this name or under another."""
        fingerprint, changed_in = visit.reads[name]

        def is_earlier(each: Visit) -> bool:
            return each.process != visit.process or each.number < visit.number

        alike = sorted(filter(is_earlier, self._by_fingerprint[fingerprint]), key=lambda x: x.process == visit.process)
        named = [each for each in self._by_name[name] if each.process == visit.process and is_earlier(each)]
        exact = [each for each in named if each.writes[name] == fingerprint]
        changers = filter(None, (self.numbered(each, visit.process) for each in changed_in))
        return list(dict.fromkeys([*(exact or alike or named)[-1:], *changers]))

    def last_seed(self, visit: Visit, generator: str) -> tuple[Visit | None, object] | None:
        """The visit that made it, unless a library did, and the state. Python's is seeded anew in a forked child.

        Putting back a state that was saved earlier is no seed.
        """
        pid, until = visit.process, visit.number
        while process := self.processes.get(pid):
            seeds = [(number, None, state) for number, which, state in process.library_seeds if which == generator]
            for number, seeder, state in sorted([*seeds, *_noted(process, Did.SEEDED, generator)], key=lambda x: -x[0]):
                saves = [at for at, _, saved in _noted(process, Did.SAVED_STATE, generator) if saved == state]
                if number <= until and min(saves, default=number) >= number:
                    return seeder, state
                if number <= until:
                    until = min(saves)
            pid = process.forked_from if generator != PYTHON and process.forked_from else 0
        return None

    def seeds(self) -> set[object]:
        own = {state for each in self.all for _, state in each.noted(Did.SEEDED)}
        return own | {state for process in self.processes.values() for *_, state in process.library_seeds}


def _noted(process: Process, what: Did, generator: str) -> list[tuple[int, Visit | None, object]]:
    """Each with its visit's number, the visit and the state."""
    visits = (each for each in process.visits.values() if each.did)
    return [(each.number, each, state) for each in visits for which, state in each.noted(what) if which == generator]
