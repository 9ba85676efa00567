"""A sweep's real coordinator, with nodes that only say what a test tells them to."""

from pairing.config.job import Job
from pairing.hardware.inventory import Device
from pairing.probe.keys import Role
from pairing.store.events import Ended, Started
from pairing.store.handshake import Joined
from pairing.store.kinds import RunKind
from pairing.store.state import RunState
from pairing.sweep.disputes import next_pairings
from pairing.sweep.jobs import rounds_to_pair
from pairing.sweep.node_verdicts import judge_nodes
from pairing.sweep.nodes import (
    Conviction,
    NodeConnected,
    NodeEnded,
    NodeJoined,
    PairingBegan,
    PairingEnded,
    RoundsDone,
    sweep_of,
)
from pairing.sweep.voting import Vote


def rank_of(host, **more):
    device = Device(kind="cuda", id=f"GPU-{host}", name="H100")
    return Joined(**{"role": Role.SUSPECT, "rank": 0, "num_ranks": 1, "host": host, "device": device} | more)


class Swept:
    """`digests` has a letter for each round of each node: {"a": "xxy"}."""

    def __init__(self, digests, job=None, groups=None, failures=None, absent=()):
        self.events, vote = [Started(job=job or Job(rounds=3), kind=RunKind.SWEEP, nodes=[*digests, *absent])], Vote()
        self.state = RunState.of(self.events)
        votes = {0: vote}
        for node, (host, letters) in enumerate(digests.items()):
            group = (groups or {}).get(host, 0)
            self.add(NodeConnected(node=node, host=host))
            self.add(NodeJoined(node=node, group=group, ranks=[rank_of(host, environment={"driver": str(group)})]))
            votes.setdefault(group, Vote()).join(node)
            for letter in letters:
                self.add(*votes[group].cast(node, ord(letter)))
            votes[group].leave(node)
            self.add(NodeEnded(node=node, **(failures or {}).get(host, {})))
        for vote in votes.values():
            self.add(*vote.close_rounds(0))
            self.add(RoundsDone(nodes={n: (done, vote.rounds_compared(n)) for n, done in vote.rounds_done.items()}))

    def add(self, *events):
        for event in events:
            self.events.append(event)
            self.state.apply(event)

    def pair(self, outcome_of):
        """`outcome_of(suspect, reference)` gives the fields of each pairing's end. Returns who was paired."""
        sweep = sweep_of(self.state)
        while found := next(next_pairings(sweep), None):
            (suspect, reference), number = found, len(sweep.pairings) + 1
            nodes = {Role.SUSPECT: suspect.number, Role.REFERENCE: reference.number}
            self.add(PairingBegan(number=number, nodes=nodes, rounds=rounds_to_pair(suspect, reference)))
            fields = {
                "verdict": "diverged",
                "reason": "They differ.",
                "action": "look",
                "result": {"attribution": None},
            }
            self.add(PairingEnded(number=number, **fields | outcome_of(suspect.name, reference.name)))
        self.add(Ended())
        return [each.nodes[Role.SUSPECT].name + each.nodes[Role.REFERENCE].name for each in sweep.pairings]

    @property
    def verdicts(self):
        return {node.name: judgement.verdict for node, judgement in judge_nodes(self.state).items()}


def convicting(broken, steady_in=1):
    def outcome_of(*names):
        for role, name in zip(reversed(Role), names, strict=True):
            if name in broken:
                found = Conviction(role=role, rank=0, device=rank_of(name).device, seen_once=False, steady_in=steady_in)
                return {"verdict": "faulty", "conviction": found}
        return {}

    return outcome_of
