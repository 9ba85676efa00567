"""The verdict on each node of a sweep. That of the sweep is its gravest node's."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from pairing.errors import Failure
from pairing.store.handshake import Differences, Joined, in_environment, in_job, listed
from pairing.store.state import RunState
from pairing.sweep.disputes import Convicted, Disputes
from pairing.sweep.jobs import misaimed_fault, rounds_of
from pairing.sweep.nodes import Node, sweep_of
from pairing.text import count, some_of
from pairing.verdict.judgement import GRAVEST_FIRST, Culprit, Judgement, Verdict, action_against
from pairing.verdict.rules import Rules, beyond_rounding
from pairing.verdict.warnings import HARDWARE_LOGS, RunWarning, faults_that_never_struck

_MOST_NAMED = 4


def judge_nodes(state: RunState) -> dict[Node, Judgement]:
    """The gravest first."""
    rules = _NodeRules(state)
    judged = {node: rules.judge(node) for node in sweep_of(state).nodes}
    return dict(sorted(judged.items(), key=lambda item: GRAVEST_FIRST.index(item[1].exit_code)))


def is_settled(state: RunState, node: Node, judgement: Judgement) -> bool:
    """Until a sweep ends, a node that nothing speaks against has no verdict."""
    return bool(state.ended or node.failure) or judgement.verdict is not Verdict.INCONCLUSIVE


def misaimed_fault_in(state: RunState) -> str | None:
    """A node has its name only once it has joined, so there is none before all have."""
    nodes = sweep_of(state).nodes
    if state.job.inject and all(node.is_connected for node in nodes):
        return misaimed_fault(state.job, [node.name for node in nodes])
    return None


def names_of(nodes: Sequence[Node], among: int) -> str:
    if len(nodes) == among > _MOST_NAMED:
        return f"all {among:,} nodes"
    return some_of([node.title for node in nodes], _MOST_NAMED)


class SweepRules(Rules):
    tests_hardware = True

    def judge(self) -> Judgement:
        state, judged = self._state, judge_nodes(self._state)
        node, gravest = next(iter(judged.items()))
        if gravest.verdict is Verdict.MATCH:
            fewest = min(each.rounds_compared for each in judged)
            rounds = count(fewest, "round") + (" or more" if any(x.rounds_compared > fewest for x in judged) else "")
            peers = "the trace" if sweep_of(state).trace else "the others in its environment"
            reason = f"No fault seen: in {rounds}, each node agrees bit for bit with {peers}."
            return replace(gravest, reason=f"{reason} That covered {coverage_of_sweep(state)}.")
        if not state.ended and gravest.verdict is Verdict.INCONCLUSIVE and not any(each.is_gone for each in judged):
            return gravest
        counts = Counter(
            each.verdict if is_settled(state, node, each) else "with no verdict" for node, each in judged.items()
        )
        summary = ", ".join(f"{number:,} {verdict}" for verdict, number in counts.items())
        return replace(gravest, reason=f"Of {len(judged):,} nodes: {summary}. {node.title}: {gravest.reason}")

    def hosts(self, judgement: Judgement) -> str:
        judged = judge_nodes(self._state)
        return names_of([node for node, each in judged.items() if each.verdict is judgement.verdict], len(judged))

    def warnings(self) -> Iterator[RunWarning]:
        for group in (sweep := sweep_of(self._state)).groups.values():
            systems = Counter(each.boot_id or each.name for node in group if (each := node.ranks[0].system))
            if (most := max(systems.values(), default=0)) > 1:
                who = f"{most:,} of the {len(group):,} nodes that voted"
                who += ", counting the trace," if group[0] is sweep.trace else ""
                detail = f"{who} ran on one machine, so a fault that strikes it all alike cannot show"
                yield RunWarning("same-device", detail)
        yield from faults_that_never_struck(self._state)

    @property
    def usage_problem(self) -> str | None:
        """If every node has one."""
        ends = [node.ended for node in sweep_of(self._state).nodes if node.is_connected]
        problems = [each.detail for each in ends if each and each.failure is Failure.USAGE]
        return problems[0] if problems and len(problems) == len(ends) else misaimed_fault_in(self._state)

    @property
    def output(self) -> str:
        return next((each.ended.output for each in sweep_of(self._state).nodes if each.ended and each.ended.output), "")


def coverage_of_sweep(state: RunState) -> str:
    """What holds for every node that was compared at all."""
    nodes = [node for node in sweep_of(state).nodes if node.rounds_compared]
    return rounds_of(state).coverage(nodes) if nodes else "nothing"


def differences_between(ours: tuple[Joined, ...], theirs: tuple[Joined, ...]) -> Differences:
    """A command may name a node's own paths, so it counts only once bits differ."""
    found = {} if len(ours) == len(theirs) else {"ranks": (str(len(ours)), str(len(theirs)))}
    for pair in zip(ours, theirs, strict=False):
        found |= in_job(*pair) | in_environment(*pair)
    return {name: values for name, values in found.items() if name != "command"}


def _command_of(node: Node) -> str:
    """Empty where it is not known, as for a trace."""
    return node.ranks[0].environment.get("command", "")


class _NodeRules:
    def __init__(self, state: RunState) -> None:
        sweep = sweep_of(state)
        self._state, self._sweep, self._disputes, self._rounds = state, sweep, Disputes(sweep), rounds_of(state)
        self._largest = max(sweep.groups.values(), key=len, default=[])
        self._finished = Counter(node.group for node in sweep.nodes if node.ended and not node.failure)

    def judge(self, node: Node) -> Judgement:
        """The first rule that applies."""
        if convicted := self._disputes.convicted.get(node):
            return self._accusation(node, convicted)
        return (
            self._dispute(node)
            or beyond_rounding(self._state, node.number)
            or self._failure(node)
            or self._cut_short()
            or self._another_environment(node)
            or self._lack_of_peers(node)
            or self._agreement(node)
        )

    def _accusation(self, node: Node, convicted: Convicted) -> Judgement:
        pairing, found, replayed_round = convicted
        assert pairing.ended
        peer = pairing.peer_of(node).title
        if replayed_round:
            evidence = (
                f"When the two were paired, it failed to repeat its own {self._rounds.describe(replayed_round)}: "
                f"it gave the value of {peer}, which repeated its own.{' It was seen once.' if found.seen_once else ''}"
            )
        else:
            evidence = f"It was paired with {peer}. {pairing.with_names(pairing.ended.reason)}"
        core = node.core if found.core is None else found.core
        culprit = Culprit(
            found.role, (node.host or "",), found.rank, found.device, core, (), found.seen_once, None, node.name
        )
        reason = f"{self._vote_on(node)} {evidence}"
        return Judgement(Verdict.FAULTY, reason, action_against(self._state, culprit), culprit)

    def _vote_on(self, node: Node) -> str:
        if not node.dissent:
            return "It gave the majority's digests."
        first = next(iter(node.dissent))
        where = f"in {len(node.dissent):,} of its {node.rounds_compared:,} rounds"
        where += f", first in {self._rounds.describe(first)}"
        if self._sweep.majorities[node.group, first] is None:
            return f"It differs from another node, with no majority, {where}."
        return f"It differs from {'the trace' if self._sweep.trace else 'the majority'} {where}."

    def _dispute(self, node: Node) -> Judgement | None:
        if not self._disputes.is_suspect(node):
            return None
        reason = self._vote_on(node)
        action = "pair it with a healthy node" if self._state.ended else "wait for its pairing"
        ours, theirs = _command_of(node), list(map(_command_of, self._disputes.opponents_of(node)))
        if theirs and all(each not in (ours, "") for each in theirs):
            reason += f" It also differs in {listed({'command': (ours, theirs[0])})}."
            return Judgement(Verdict.NOT_COMPARABLE, reason, "give it the same command")
        if node in self._disputes.unrepeated:
            other, place = self._disputes.unrepeated[node]
            where = self._rounds.describe(place)
            reason += f" But {other.title} gave that digest of {where} too, and the outlier's when it was paired."
        if node in self._disputes.like_a_convicted:
            other, place = self._disputes.like_a_convicted[node]
            reason += f" In {self._rounds.describe(place)} it gave the same as {other.title}, which is faulty."
        pairings = [each for each in node.pairings if each.peer_of(node) not in self._disputes.convicted]
        if not pairings:
            reason += " It was not paired with a node that is clear." if self._state.ended else " It is not yet paired."
        elif not (ended := pairings[-1].ended):
            reason += f" Its pairing with {pairings[-1].peer_of(node).title} has not ended."
        elif ended.verdict == Verdict.MATCH:
            reason += f" Paired with {pairings[-1].peer_of(node).title} it matched, so nobody is accused."
            action = self._rounds.after_a_match
        else:
            reason += f" It was paired with {pairings[-1].peer_of(node).title}. {pairings[-1].with_names(ended.reason)}"
            action = pairings[-1].with_names(ended.action)
        return Judgement(Verdict.DIVERGED, reason, action)

    def _failure(self, node: Node) -> Judgement | None:
        if not (node.ended and (failure := node.ended.failure)):
            return None
        detail = node.ended.detail.rstrip(".")
        after = f", after {count(node.rounds_done, 'round')}" if node.rounds_done else ""
        if failure is Failure.USAGE:
            return Judgement(Verdict.INCONCLUSIVE, f"It could not run the job: {detail}.", "mend that, and sweep again")
        action = "read its log, and sweep again"
        if failure in (Failure.WORKLOAD, Failure.KILLED) and self._finished.total() and not node.is_gone:
            action = f"others got through the same work; read {HARDWARE_LOGS}"
        if failure is Failure.WORKLOAD:
            return Judgement(Verdict.WORKLOAD_FAILED, f"Its job {detail}{after}.", action)
        return Judgement(Verdict.INCONCLUSIVE, f"It {detail}{after}.", f"this clears nothing; {action}")

    def _cut_short(self) -> Judgement | None:
        """Until the end, a pairing may yet convict the majority."""
        if (ended := self._state.ended) and not ended.cut_short:
            return None
        why = f"was cut short: {ended.cut_short}" if ended else "has not ended, or its coordinator was killed"
        return Judgement(Verdict.INCONCLUSIVE, f"The sweep {why}.", "this clears nothing; let a sweep reach its end")

    def _another_environment(self, node: Node) -> Judgement | None:
        trace, group = self._sweep.trace, self._disputes.group_of(node)
        others = (each[0] for each in (self._largest, *self._sweep.groups.values()) if each is not group)
        if (trace in group if trace else len(group) > 1) or not (other := trace or next(others, None)):
            return None
        differences = differences_between(node.ranks, other.ranks)
        alone = "" if trace else "is alone in its environment, and "
        reason = f"It {alone}differs from {other.title} in {listed(differences)}."
        return Judgement(Verdict.NOT_COMPARABLE, reason, f"give it the same {', '.join(differences)}")

    def _lack_of_peers(self, node: Node) -> Judgement | None:
        """In a timed sweep, the fastest node's last rounds are its alone."""
        if node.rounds_compared and (node.rounds_compared == node.rounds_done or self._finished[node.group] > 1):
            return None
        reason = f"Only {node.rounds_compared:,} of its {node.rounds_done:,} rounds were done by another node too."
        return Judgement(Verdict.INCONCLUSIVE, reason, "this clears nothing; sweep it again with other nodes")

    def _agreement(self, node: Node) -> Judgement:
        alone = self._disputes.unconfirmed_rounds(node)
        if alone and self._disputes.are_too_many_to_explain(node, alone):
            reason = (
                f"No other node gave its digest in {len(alone):,} of its {node.rounds_compared:,} rounds. Those that "
                "differ from it are convicted, but only of faults that did not recur, which need not explain them all."
            )
            return Judgement(Verdict.INCONCLUSIVE, reason, "this clears nothing; sweep it again among healthy nodes")
        if alone:
            reason = (
                f"No fault seen: each node that differs from it is convicted, or gave a convicted node's value. But "
                f"no other node gave its digest in {len(alone):,} of its {node.rounds_compared:,} rounds."
            )
            return Judgement(Verdict.MATCH, reason, "no fault seen; sweep it again among healthy nodes")
        peer = "the trace" if self._sweep.trace else "the majority"
        peer = "another node" if node.dissent else peer
        reason = f"No fault seen: in {count(node.rounds_compared, 'round')}, it agrees bit for bit with {peer}."
        return Judgement(Verdict.MATCH, reason, "no fault seen; sweep for longer to catch rarer faults")
