"""Each device's record, read from run folders. Nothing is stored."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

from pairing.errors import UsageError
from pairing.fleet.run_folders import check_whole, run_folders
from pairing.hardware.inventory import usable_cores
from pairing.probe.keys import Role
from pairing.report.status import read_run
from pairing.store.events import Device, Joined, RunKind
from pairing.store.state import RunState
from pairing.verdict.evidence import Culprit, device_in_question, odd_result_of
from pairing.verdict.judgement import Judgement, Verdict
from pairing.verdict.rules import judge
from pairing.verdict.sweep import judge_nodes
from pairing.verdict.warnings import deciding_flaws

ON_A_FAULTY_HOST, NOT_ACCUSED = "on-faulty-host", "not-accused"
_FOLDERS_IN_A_TASK, _MOST_PROCESSES = 100, 8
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
    is_sighting: bool = False
    """It gave an odd result once, in a script whose software may have done that. It is no conviction."""


@dataclass(frozen=True)
class DeviceRecord:
    name: str
    """Its serial or UUID. A CPU has its host's name."""
    device: Device
    entries: list[Entry]
    """The oldest first."""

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
    runs: dict[tuple[object, ...], list[tuple[Device, Entry]]] = {}
    num_drills = 0
    for run in _read_all(list(run_folders(paths, on_damage))):
        if run.damage:
            on_damage(run.damage)
        num_drills += run.is_a_drill
        # A copy of a folder, or one that was resumed elsewhere, is the same run.
        same_run = tuple(sorted({(each.time, each.host, device.id) for device, each in run.entries}))
        runs[same_run] = max(runs.get(same_run, run.entries), run.entries, key=_weight)
    return _by_device([each for entries in runs.values() for each in entries]), num_drills


class _Run(NamedTuple):
    entries: list[tuple[Device, Entry]]
    is_a_drill: bool = False
    damage: str = ""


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
        check_whole(folder, state, (judgement := judge(state)).verdict)
        return _Run(list(_entries(state, judgement, folder)))
    except UsageError as error:
        return _Run([], damage=f"{error}" if str(folder) in str(error) else f"{folder}: {error}")
    except Exception:  # Events that each parse can contradict one another in any way, and the other folders count.
        return _Run([], damage=f"{folder}: its events do not fit together")


def _weight(entries: list[tuple[Device, Entry]]) -> tuple[bool, int]:
    return any(each.verdict == Verdict.FAULTY for _, each in entries), sum(each.compared for _, each in entries)


def _entries(state: RunState, judgement: Judgement, folder: Path) -> Iterator[tuple[Device, Entry]]:
    """A check and a flaw of a script are about software, and an unpaired run compares nothing."""
    blank = Entry(state.started.time, "", "", False, None, "rounds" if state.sweep else "steps", 0, 0, folder)
    if state.sweep:
        for node, of_node in judge_nodes(state).items():
            entry = replace(blank, core=node.core, compared=node.rounds_compared, wrong=len(node.dissent))
            is_odd = any(each.ended and each.ended.odd_side is each.role_of(node) for each in node.pairings)
            entry = replace(entry, is_sighting=is_odd and not of_node.culprit)
            yield from _of_ranks(node.ranks, of_node, of_node.culprit, entry)
    elif state.kind in (RunKind.PAIR, RunKind.VERIFY) and not deciding_flaws(state):
        findings = state.findings
        wrong = max(findings.steps_mismatched, bool(findings.first))
        entry = replace(blank, compared=max(findings.steps_compared, wrong), wrong=wrong)
        found: dict[tuple[str, str], tuple[Device, Entry]] = {}  # Both sides may have run on one device.
        for role in Role if state.is_pair else [Role.SUSPECT]:
            culprit = judgement.culprit if judgement.culprit and judgement.culprit.role is role else None
            for device, each in _of_ranks(state.handshake.ranks[role].values(), judgement, culprit, entry):
                if (each.host, device.id) not in found or each.verdict != NOT_ACCUSED:
                    found[each.host, device.id] = device, each
        if odd := odd_result_of(state):
            ranks = (joined for joined in state.handshake.ranks[odd.role].values() if joined.rank in odd.sources)
            for joined in ranks:
                device = device_in_question(state, joined)
                _, seen = found.get(key := (joined.host, device.id), found[joined.host, joined.device.id])
                found[key] = device, replace(seen, is_sighting=True)
        yield from found.values()


def _of_ranks(
    ranks: Iterable[Joined], judgement: Judgement, culprit: Culprit | None, entry: Entry
) -> Iterator[tuple[Device, Entry]]:
    devices = {(joined.host, device.id): device for joined in ranks for device in joined.devices}
    if culprit and culprit.device and len(culprit.hosts) == 1:  # It may be the CPU under a GPU's rank.
        devices.setdefault((culprit.hosts[0], culprit.device.id), culprit.device)
    for (host, _), device in devices.items():
        verdict = _verdict_on(host, device, judgement, culprit, is_alone=len(devices) == 1)
        found = replace(
            entry, host=host, verdict=verdict, wrong=0 if verdict in (Verdict.MATCH, NOT_ACCUSED) else entry.wrong
        )
        if culprit and verdict == Verdict.FAULTY:
            found = replace(found, seen_once=culprit.seen_once, core=culprit.core)
        yield device, found


def _verdict_on(host: str, device: Device, judgement: Judgement, culprit: Culprit | None, *, is_alone: bool) -> str:
    if judgement.verdict is not Verdict.FAULTY:
        return str(judgement.verdict)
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
        devices[name] = device.model_copy(update={"serial": serials[device.id]}) if device.id in serials else device
        grouped[name].append(entry)
    records = [DeviceRecord(name, devices[name], grouped[name]) for name in sorted(grouped)]
    return sorted(
        records, key=lambda record: (*_GRAVEST_FIRST[:-1], Verdict.INCONCLUSIVE, Verdict.MATCH).index(record.verdict)
    )
