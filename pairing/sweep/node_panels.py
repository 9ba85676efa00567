"""What the page shows of a sweep: the nodes that need attention, and all nodes by rounds."""

from collections import Counter
from dataclasses import asdict
from typing import Any

from pairing.report.liveness import Liveness
from pairing.report.panels import Hyperlink, Table
from pairing.store.state import RunState
from pairing.sweep.disputes import Disputes
from pairing.sweep.jobs import rounds_of
from pairing.sweep.node_table import deciding_pairing, in_brief
from pairing.sweep.node_verdicts import judge_nodes
from pairing.sweep.nodes import Node, Pairing, sweep_of
from pairing.verdict.judgement import Judgement, Verdict

_MOST_COLUMNS = 100
_MOST_LISTED = 50


def _link(pairing: Pairing) -> Hyperlink:
    return Hyperlink(f"pairing {pairing.number}", f"{pairing.folder}/report.html")


def _needs_attention(node: Node, judgement: Judgement) -> bool:
    """Until a sweep ends, every other node is inconclusive too."""
    has_failed = bool(node.ended and node.ended.failure)
    return judgement.verdict is not Verdict.MATCH and (judgement.verdict is not Verdict.INCONCLUSIVE or has_failed)


def bad_nodes(state: RunState, is_over: bool) -> Table:
    rows, disputes = list[tuple[str | Hyperlink, ...]](), Disputes(sweep_of(state))
    is_whole = bool(state.ended and not state.ended.cut_short)
    for node, judgement in judge_nodes(state).items():
        if _needs_attention(node, judgement) or (is_whole and judgement.exit_code):
            pairing, differing = (
                deciding_pairing(node, judgement, disputes),
                f"{len(node.dissent):,} of {node.rounds_compared:,}",
            )
            verdict = "suspect" if judgement.verdict is Verdict.DIVERGED and not is_over else str(judgement.verdict)
            rows.append(
                (node.title, verdict, differing, in_brief(node, judgement, pairing), _link(pairing) if pairing else "")
            )
    title = f"Nodes that need attention: {len(rows):,} of {len(sweep_of(state).nodes):,}"
    caption = f"These are the first {_MOST_LISTED}." if len(rows) > _MOST_LISTED else ""
    return Table(
        "bad-nodes", title, rows[:_MOST_LISTED], ("Node", "Verdict", "Rounds that differ", "Why", "Evidence"), caption
    )


def rounds_by_node(state: RunState, liveness: Liveness) -> dict[str, Any]:
    judged = judge_nodes(state)
    last = max(rounds_of(state).planned or 1, *(node.rounds_done for node in judged))
    width = -(-last // _MOST_COLUMNS)

    def mark(first: int, times: int) -> tuple[int, str]:
        where = (
            rounds_of(state).describe(first)
            if width == 1
            else f"{times:,} of rounds {first:,} to {first + width - 1:,}"
        )
        return first, f"differs in {where}"

    def row(node: Node, judgement: Judgement) -> dict[str, Any]:
        doing = "finished" if node.ended else "running" if node.is_connected else "not joined"
        is_judged = state.ended or not liveness.is_alive or _needs_attention(node, judgement)
        columns = Counter((place - 1) // width for place in node.dissent)
        return {
            "name": node.title,
            "state": liveness.nodes.get(node.name) or (judgement.verdict if is_judged else doing),
            "done": node.rounds_done,
            "compared": node.rounds_compared,
            "marks": [mark(column * width + 1, times) for column, times in columns.items()],
            "links": [asdict(_link(each)) for each in node.pairings],
        }

    return {"last": last, "width": width, "nodes": [row(*each) for each in judged.items()]}
