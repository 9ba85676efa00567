"""Builds a run's events by hand."""

from pairing.job.keys import Phase, Role
from pairing.job.options import Job
from pairing.results.events import Device, Joined, Mismatch, Replayed, Started, Step, Tally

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
    return [
        Replayed(step=number, role=REFERENCE, unrepeated=reference),
        Replayed(step=number, role=SUSPECT, unrepeated=suspect),
    ]
