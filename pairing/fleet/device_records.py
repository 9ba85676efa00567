"""Each device's record, read from run folders. Nothing is stored."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

from pairing.errors import UsageError
from pairing.fleet.notes import Note, read_notes
from pairing.fleet.run_folders import check_whole, run_folders
from pairing.hardware.inventory import Device, usable_cores
from pairing.report.run_view import RunView, Tested, view_for
from pairing.report.status import read_run
from pairing.verdict.judgement import Culprit, Judgement, Verdict

ON_A_FAULTY_HOST, NOT_ACCUSED = "on-faulty-host", "not-accused"
_FOLDERS_IN_A_TASK, _MOST_PROCESSES = 100, 8
_MOST_NAMED = 8
_GRAVEST_FIRST = (Verdict.FAULTY, ON_A_FAULTY_HOST, Verdict.DIVERGED, Verdict.MATCH)


@dataclass(frozen=True)
class Entry:
    """One device in one run."""

    time: float
    host: str
    verdict: str
    seen_once: bool
    core: int | None
    unit: Literal["steps", "rounds"]
    compared: int
    wrong: int
    """Those that differed, unless they are known to be another device's errors."""
    folder: Path
    node: str | None = None
    """Its name in a sweep."""
    is_sighting: bool = False
    """It gave an odd result once, in a script whose software may have done that. It is no conviction."""


@dataclass(frozen=True)
class DeviceRecord:
    name: str
    """Its serial or UUID. A CPU has its host's name."""
    device: Device
    entries: list[Entry]
    """The oldest first."""
    notes: Sequence[Note] = ()

    def goes_by(self, name: str) -> bool:
        uuid = self.device.id if self.device.id.startswith("GPU-") else self.name
        return name.strip().casefold() in (self.name.casefold(), uuid.casefold())

    @property
    def verdict(self) -> str:
        """The gravest that it ever had: real defects come and go, so a later match clears nothing."""
        had = {entry.verdict for entry in self.entries}
        return next((each for each in _GRAVEST_FIRST if each in had), Verdict.INCONCLUSIVE)

    @property
    def seen_once(self) -> bool:
        convictions = {(each.time, each.seen_once) for each in self.entries if each.verdict == Verdict.FAULTY}
        return [seen_once for _, seen_once in convictions] == [True]


def read_history(paths: Iterable[Path], on_damage: Callable[[str], object]) -> tuple[list[DeviceRecord], int]:
    """The gravest first, and with the number of drills that were left out."""
    runs: dict[object, list[tuple[Device, Entry]]] = {}
    num_drills, note_files = 0, list[Path]()
    for run in _read_all(list(run_folders(paths, on_damage, note_files.append))):
        if run.damage:
            on_damage(run.damage)
        num_drills += run.is_a_drill
        # A copy of a folder, or one that was resumed elsewhere, is the same run.
        same_run = run.about or tuple(sorted({(each.time, each.host, device.id) for device, each in run.entries}))
        runs[same_run] = max(runs.get(same_run, run.entries), run.entries, key=_weight)
    records = _by_device([each for entries in runs.values() for each in entries])
    notes = read_notes(note_files, on_damage)
    return [replace(each, notes=[x for x in notes if each.goes_by(x.device)]) for each in records], num_drills


def record_named(records: Sequence[DeviceRecord], name: str) -> DeviceRecord:
    found = [each for each in records if each.name == name] or [each for each in records if each.goes_by(name)]
    if len(found) != 1:
        known = ", ".join(each.name for each in (found or records)[:_MOST_NAMED]) or "none"
        raise UsageError(f"--note: {len(found) or 'no'} devices there have the name {name}; there are {known}")
    return found[0]


class _Run(NamedTuple):
    entries: list[tuple[Device, Entry]]
    is_a_drill: bool = False
    damage: str = ""
    about: object = None


def _read_all(folders: list[Path]) -> Iterator[_Run]:
    if len(folders) <= _FOLDERS_IN_A_TASK:
        yield from map(_read, folders)
        return
    with ProcessPoolExecutor(min(len(usable_cores()), _MOST_PROCESSES)) as pool:
        yield from pool.map(_read, folders, chunksize=_FOLDERS_IN_A_TASK)


def _read(folder: Path) -> _Run:
    try:
        state, _ = read_run(folder)
        if state.injected:
            return _Run([], is_a_drill=True)
        view = view_for(state)
        check_whole(folder, state, view.judgement.verdict)
        return _Run(list(_entries(view, folder)), about=view.about())
    except UsageError as error:
        return _Run([], damage=f"{error}" if str(folder) in str(error) else f"{folder}: {error}")
    except Exception:  # Events that each parse can contradict one another in any way, and the other folders count.
        return _Run([], damage=f"{folder}: its events do not fit together")


def _weight(entries: list[tuple[Device, Entry]]) -> tuple[bool, int]:
    return any(each.verdict == Verdict.FAULTY for _, each in entries), sum(each.compared for _, each in entries)


def _entries(view: RunView, folder: Path) -> Iterable[tuple[Device, Entry]]:
    if not view.rules.goes_on_record:
        return ()
    found: dict[tuple[int | None, str, str], tuple[Device, Entry]] = {}  # Both sides may have run on one device.
    all_tested = list(view.tested())
    for tested in all_tested:
        for device, entry in _of_ranks(tested, view.state.started.time, folder):
            if (key := (tested.node, entry.host, device.id)) not in found or found[key][1].verdict == NOT_ACCUSED:
                found[key] = device, entry
    for tested in all_tested:
        for host, device in tested.sighted:
            key = tested.node, host, device.id
            found[key] = device, replace(found[key][1], is_sighting=True)
    return found.values()


def _of_ranks(tested: Tested, time: float, folder: Path) -> Iterator[tuple[Device, Entry]]:
    devices = {(joined.host, device.id): device for joined in tested.ranks for device in joined.devices}
    devices |= {(host, device.id): device for host, device in tested.sighted}
    if (culprit := tested.culprit) and culprit.device and len(culprit.hosts) == 1:  # It may be a GPU rank's CPU.
        devices.setdefault((culprit.hosts[0], culprit.device.id), culprit.device)
    for (host, _), device in devices.items():
        verdict = _verdict_on(host, device, tested.judgement, culprit, is_alone=len(devices) == 1)
        wrong = 0 if verdict in (Verdict.MATCH, NOT_ACCUSED) else tested.wrong
        entry = Entry(time, host, verdict, False, tested.core, tested.unit, tested.compared, wrong, folder)
        if tested.node is not None:
            entry = replace(entry, node=tested.name)
        if culprit and verdict == Verdict.FAULTY:
            entry = replace(entry, seen_once=culprit.seen_once, core=culprit.core)
        yield device, entry


def _verdict_on(host: str, device: Device, judgement: Judgement, culprit: Culprit | None, *, is_alone: bool) -> str:
    if judgement.verdict is not Verdict.FAULTY:
        return str(judgement.word)
    if not culprit:
        return NOT_ACCUSED
    if not culprit.hosts:
        return Verdict.DIVERGED
    if host not in culprit.hosts or (culprit.device and culprit.device.id != device.id):
        return NOT_ACCUSED
    return Verdict.FAULTY if culprit.device or is_alone or device.kind == "cpu" else ON_A_FAULTY_HOST


def _by_device(entries: list[tuple[Device, Entry]]) -> list[DeviceRecord]:
    """A board's serial is not always readable, so a UUID that once came with one goes by it throughout."""
    serials = {device.id: device.serial for device, _ in entries if device.serial}
    devices, grouped = dict[str, Device](), defaultdict(list)
    for device, entry in sorted(entries, key=lambda each: each[1].time):
        if device.id.startswith("GPU-"):
            name = serials.get(device.id, device.id)
        else:
            name = entry.host if device.kind == "cpu" else f"{entry.host} {device.id}"
        devices[name] = replace(device, serial=serials[device.id]) if device.id in serials else device
        grouped[name].append(entry)
    records = [DeviceRecord(name, devices[name], grouped[name]) for name in sorted(grouped)]
    order = (*_GRAVEST_FIRST[:-1], Verdict.INCONCLUSIVE, Verdict.MATCH)
    return sorted(records, key=lambda record: order.index(record.verdict))
