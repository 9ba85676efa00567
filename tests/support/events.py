"""Builds a run's events by hand."""

from pairing.compare.mismatch import Mismatch
from pairing.compare.tallies import Tally
from pairing.config.job import Job
from pairing.hardware.inventory import Device
from pairing.probe.keys import Phase, Role
from pairing.script.script_workload import Provenance
from pairing.store.events import Replayed, Started, Step
from pairing.store.folder import RunFolder
from pairing.store.handshake import Joined

REFERENCE, SUSPECT = Role
COMPARED = (Tally(0, Phase.FORWARD, "mlp", None, 10, 1000),)


def handshake(job=None, num_ranks=2, **suspect):
    events = [Started(job=job or Job(tp=num_ranks))]
    for role, host in ((REFERENCE, "good"), (SUSPECT, "flagged")):
        devices = [Device(kind="cuda", id=f"GPU-{host}-{number}") for number in range(num_ranks + 1)]
        for rank in range(num_ranks):
            fields = {"host": host, "device": devices[rank], "host_devices": devices}
            fields |= suspect if role is SUSPECT else {}
            events.append(Joined(role=role, rank=rank, num_ranks=num_ranks, **fields))
    return events


def step(number, loss=2.0, **more):
    return Step(**{"step": number, "compared": COMPARED, "losses": dict.fromkeys(Role, loss), "seconds": 1} | more)


def mismatch(number, rank=1, ordinal=5, site="layers.1.mlp", **more):
    return Mismatch(**{"step": number, "ordinal": ordinal, "rank": rank, "phase": Phase.FORWARD, "site": site} | more)


def replay(number, reference=(), suspect=()):
    """As a released run folder has it, with no checksums."""
    return [
        Replayed(step=number, role=REFERENCE, unrepeated=reference),
        Replayed(step=number, role=SUSPECT, unrepeated=suspect),
    ]


def attempts(number, reference, suspect, ranks=(1,)):
    """Each side's results as letters: "ab" gave a at first, and b in its one replay."""
    return [
        Replayed(
            step=number,
            role=role,
            unrepeated=ranks if len(set(results)) > 1 else (),
            times=len(results) - 1,
            flaky=len(set(results)) > 1 and results[0] in results[1:],
            checksums=tuple(map(ord, results)),
        )
        for role, results in ((REFERENCE, reference), (SUSPECT, suspect))
    ]


def same_operators(*ranks):
    """What a script's ranks report after a mismatch, if both sides computed it alike."""
    return [Provenance(role=role, rank=rank, operators="same") for rank in ranks or (0, 1) for role in Role]


def changed(events, role=None, rank=None, **fields):
    """A handshake with other fields: on both sides, on one, or on one rank."""

    def is_meant(event):
        return isinstance(event, Joined) and role in (None, event.role) and rank in (None, event.rank)

    return [event.model_copy(update=fields) if is_meant(event) else event for event in events]


def store(path, events):
    folder = RunFolder.create(path)
    for event in events:
        folder.append(event)
    return folder
