"""A sweep in rows: one for each node, and the facts about the whole."""

from collections.abc import Iterator

from pairing.attribution.operator_tests import ErrorRate
from pairing.store.state import RunState
from pairing.sweep.disputes import Disputes
from pairing.sweep.jobs import rounds_of
from pairing.sweep.node_verdicts import coverage_of_sweep, judge_nodes
from pairing.sweep.nodes import Node, Pairing, sweep_of
from pairing.verdict.judgement import Judgement, Verdict

_MATCHES_LISTED = 16
_HEADER: tuple[str, ...] = ("node", "verdict", "rounds", "differing", "why")


def progress_of_sweep(state: RunState) -> tuple[int, int | None, str]:
    """Rounds done and planned, over all nodes, and what is going on."""
    nodes, planned = sweep_of(state).nodes, rounds_of(state).planned
    counts = {
        "finished": sum(bool(node.ended and not node.ended.failure) for node in nodes),
        "running": sum(node.is_connected and not node.ended for node in nodes),
        "not joined": sum(not (node.is_connected or node.ended) for node in nodes),
        "failed": sum(bool(node.ended and node.ended.failure) for node in nodes),
        "differing": sum(bool(node.dissent) for node in nodes),
        "being paired": 2 * sum(not each.ended for each in sweep_of(state).pairings),
    }
    doing = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
    return sum(node.rounds_done for node in nodes), planned and planned * len(nodes), f"nodes: {doing}"


def deciding_pairing(node: Node, judgement: Judgement, disputes: Disputes) -> Pairing | None:
    if convicted := disputes.convicted.get(node):
        return convicted.pairing
    return node.pairings[-1] if node.pairings and judgement.verdict is Verdict.DIVERGED else None


def error_rate_of(node: Node, judgement: Judgement) -> ErrorRate:
    """A node that differs only from wrong ones has made no error."""
    return ErrorRate(node.rounds_compared, 0 if judgement.verdict is Verdict.MATCH else len(node.dissent))


def node_table(state: RunState) -> list[tuple[str, ...]]:
    rows, num_matches, disputes = [_HEADER], 0, Disputes(sweep_of(state))
    for node, judgement in judge_nodes(state).items():
        if (num_matches := num_matches + (judgement.verdict is Verdict.MATCH)) <= _MATCHES_LISTED:
            counts = f"{node.rounds_compared:,}", f"{len(node.dissent):,}"
            pairing = deciding_pairing(node, judgement, disputes)
            why = in_brief(node, judgement, pairing) + (f" (see {pairing.folder})" if pairing else "")
            rows.append((node.title, str(judgement.verdict), *counts, why))
    if num_matches > _MATCHES_LISTED:
        rows.append((f"{num_matches - _MATCHES_LISTED:,} more", "match", "", "", ""))
    return rows


def in_brief(node: Node, judgement: Judgement, pairing: Pairing | None) -> str:
    if judgement.verdict is Verdict.MATCH and not node.dissent:
        return ""
    if not (judgement.culprit and pairing and pairing.ended):
        return judgement.reason
    culprit, operator = judgement.culprit, (pairing.ended.result.get("attribution") or {}).get("op")
    parts = [operator or "it failed to repeat itself", culprit.device.id if culprit.device else ""]
    parts += [f"core {culprit.core}"] if culprit.core is not None and not node.part else []
    return ", ".join(filter(None, [*parts, "seen once" if culprit.seen_once else ""]))


def sweep_facts(state: RunState) -> Iterator[tuple[str, str]]:
    yield "covered", coverage_of_sweep(state)
    groups = [group for group in sweep_of(state).groups.values() if len(group) > 1]
    if len(groups) > 1:
        sizes = ", ".join(f"{len(group):,}" for group in groups)
        yield "environments", f"groups of {sizes} nodes differ in their job or environment, and voted apart"
    ranks = [joined for node in sweep_of(state).nodes for joined in node.ranks]
    tested = {(joined.host, device.id) for joined in ranks for device in joined.devices}
    present = {(joined.host, device.id): device for joined in ranks for device in joined.host_devices}
    for title, keys in (("tested", tested & present.keys()), ("not tested", present.keys() - tested)):
        names = sorted(present[key].name or key[1] for key in keys)
        if names:
            yield title, "; ".join(f"{names.count(name):,} × {name}" for name in dict.fromkeys(names))
    yield from (("note", note) for note in dict.fromkeys(note for joined in ranks for note in joined.notes))
    yield from (("injected", spec) for spec in state.injected)
