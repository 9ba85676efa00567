"""A sweep in rows: one for each node, and the facts about the whole."""

from collections.abc import Iterator

from pairing.store.state import RunState
from pairing.store.sweep import Node, Pairing
from pairing.verdict.arbitration import ErrorRate
from pairing.verdict.disputes import Disputes
from pairing.verdict.judgement import Judgement, Verdict
from pairing.verdict.sweep import coverage_of_sweep, judge_nodes

_MATCHES_LISTED = 16
_HEADER: tuple[str, ...] = ("node", "verdict", "rounds", "differing", "why")


def planned_rounds(state: RunState) -> int | None:
    return state.job.rounds if state.is_script else state.job.planned_rounds


def progress_of_sweep(state: RunState) -> tuple[int, int | None, str]:
    """Rounds done and planned, over all nodes, and what is going on."""
    assert state.sweep
    nodes, planned = state.sweep.nodes, planned_rounds(state)
    counts = {
        "finished": sum(bool(node.ended and not node.ended.failure) for node in nodes),
        "running": sum(node.is_connected and not node.ended for node in nodes),
        "not joined": sum(not (node.is_connected or node.ended) for node in nodes),
        "failed": sum(bool(node.ended and node.ended.failure) for node in nodes),
        "differing": sum(bool(node.dissent) for node in nodes),
        "being paired": 2 * sum(not each.ended for each in state.sweep.pairings),
    }
    doing = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
    return sum(node.rounds_done for node in nodes), planned and planned * len(nodes), f"nodes: {doing}"


def deciding_pairing(node: Node, judgement: Judgement, disputes: Disputes) -> Pairing | None:
    if convicted := disputes.convicted.get(node):
        return convicted.pairing
    return node.pairings[-1] if node.pairings and judgement.verdict is Verdict.DIVERGED else None


def gravest_pairing(state: RunState) -> Pairing | None:
    assert state.sweep
    return deciding_pairing(*next(iter(judge_nodes(state).items())), Disputes(state.sweep))


def error_rate_of(node: Node, judgement: Judgement) -> ErrorRate:
    """A node that differs only from wrong ones has made no error."""
    return ErrorRate(node.rounds_compared, 0 if judgement.verdict is Verdict.MATCH else len(node.dissent))


def node_table(state: RunState) -> list[tuple[str, ...]]:
    assert state.sweep
    rows, num_matches, disputes = [_HEADER], 0, Disputes(state.sweep)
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
    return ", ".join(filter(None, [*parts, "seen once" * culprit.seen_once]))


def sweep_facts(state: RunState) -> Iterator[tuple[str, str]]:
    assert state.sweep
    yield "covered", coverage_of_sweep(state)
    groups = [group for group in state.sweep.groups.values() if len(group) > 1]
    if len(groups) > 1:
        sizes = ", ".join(f"{len(group):,}" for group in groups)
        yield "environments", f"groups of {sizes} nodes differ in their job or environment, and voted apart"
    ranks = [joined for node in state.sweep.nodes for joined in node.ranks]
    tested = {(joined.host, device.id) for joined in ranks for device in joined.devices}
    present = {(joined.host, device.id): device for joined in ranks for device in joined.host_devices}
    for title, keys in (("tested", tested & present.keys()), ("not tested", present.keys() - tested)):
        names = sorted(present[key].name or key[1] for key in keys)
        if names:
            yield title, "; ".join(f"{names.count(name):,} × {name}" for name in dict.fromkeys(names))
    yield from (("note", note) for note in dict.fromkeys(note for joined in ranks for note in joined.notes))
    yield from (("injected", spec) for spec in state.injected)
