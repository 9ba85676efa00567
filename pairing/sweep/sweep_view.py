"""What the outputs show of a sweep."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

from pairing.attribution.operator_tests import ErrorRate
from pairing.errors import UsageError
from pairing.record import Event, Record
from pairing.report.facts import as_table, culprit_row
from pairing.report.liveness import Liveness, Present
from pairing.report.metrics import HOST_LABELS
from pairing.report.panels import Hyperlink, Table, Tile
from pairing.report.result import culprit_result
from pairing.report.run_view import Measure, Rows, RunView, Tested
from pairing.report.schema import CulpritNode, OperatorRate
from pairing.report.tiles import progress_tile
from pairing.store.folder import RunFolder
from pairing.store.state import RunState
from pairing.sweep.disputes import Disputes
from pairing.sweep.jobs import rounds_of
from pairing.sweep.node_verdicts import coverage_of_sweep, is_settled, judge_nodes, names_of
from pairing.sweep.nodes import Dissent, Node, Pairing, PairingEnded, sweep_of
from pairing.sweep.outcomes import outcome_of
from pairing.text import count
from pairing.verdict.judgement import Judgement, Verdict

_MATCHES_LISTED = 16
_MOST_LISTED = 50
_MOST_COLUMNS = 100


class NodeResult(Record):
    """One node of a sweep. `host` is null if a node that was not named never joined."""

    host: str | None
    name: str
    verdict: Verdict
    reason: str
    culprit: CulpritNode | None
    devices: list[str]
    rounds: OperatorRate
    pairings: list[str]
    reproducer: str | None


class _Fields(Record):
    nodes: list[NodeResult] = []


class SweepView(RunView):
    has_bundle = False
    has_steps, result_fields, mode = False, _Fields, "sweep"
    csv_headers = {
        "nodes": ("node", "host", "verdict", "rounds_compared", "rounds_differing", "reason"),
        "differing_rounds": ("node", "round", "digest"),
    }

    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._sweep = sweep_of(state)

    @cached_property
    def _judged(self) -> dict[Node, Judgement]:
        return judge_nodes(self.state)

    @cached_property
    def _deciding(self) -> dict[Node, Pairing]:
        """The pairing behind each verdict that has one."""
        diverged = (node for node, judged in self._judged.items() if judged.verdict is Verdict.DIVERGED)
        convicted = {node: each.pairing for node, each in Disputes(self._sweep).convicted.items()}
        return {node: node.pairings[-1] for node in diverged if node.pairings} | convicted

    def _outcome(self, node: Node) -> PairingEnded | None:
        return self._deciding[node].ended if node in self._deciding else None

    def _in_brief(self, node: Node) -> str:
        judged, outcome = self._judged[node], self._outcome(node)
        if judged.verdict is Verdict.MATCH and not node.dissent:
            return ""
        if not ((culprit := judged.culprit) and outcome):
            return judged.reason
        operator = (outcome.result.get("attribution") or {}).get("op")
        parts = [operator or "it failed to repeat itself", culprit.device.id if culprit.device else ""]
        parts += [f"core {culprit.core}"] if culprit.core is not None and not node.part else []
        return ", ".join(filter(None, [*parts, "seen once" if culprit.seen_once else ""]))

    def _needs_attention(self, node: Node) -> bool:
        """Until a sweep ends, every other node is inconclusive too."""
        verdict = self._judged[node].verdict
        return verdict is not Verdict.MATCH and (verdict is not Verdict.INCONCLUSIVE or bool(node.failure))

    def blame_rows(self) -> Rows:
        node = next(iter(self._judged))
        if culprit := self.judgement.culprit:
            yield culprit_row(culprit, node.title)
        if gravest := self._outcome(node):
            with_names = self._deciding[node].with_names
            yield from ((with_names(name), with_names(text)) for name, text in gravest.facts)

    def answer_panels(self, now: Present) -> Iterable[Table]:
        rows, is_whole = list[tuple[str | Hyperlink, ...]](), self.state.ended and not self.state.ended.cut_short
        for node, judged in self._judged.items():
            if self._needs_attention(node) or (is_whole and judged.exit_code):
                verdict = "suspect" if judged.verdict is Verdict.DIVERGED and not now.is_over else str(judged.verdict)
                differing = f"{len(node.dissent):,} of {node.rounds_compared:,}"
                evidence = _link(self._deciding[node]) if node in self._deciding else ""
                rows.append((node.title, verdict, differing, self._in_brief(node), evidence))
        title = f"Nodes that need attention: {len(rows):,} of {len(self._judged):,}"
        header = "Node", "Verdict", "Rounds that differ", "Why", "Evidence"
        caption = f"These are the first {_MOST_LISTED}." if len(rows) > _MOST_LISTED else ""
        return [Table("bad-nodes", title, rows[:_MOST_LISTED], header, caption)]

    def details(self) -> list[tuple[str, str]]:
        rows = [("covered", coverage_of_sweep(self.state))]
        if len(sizes := [f"{len(group):,}" for group in self._sweep.groups.values() if len(group) > 1]) > 1:
            apart = f"groups of {', '.join(sizes)} nodes differ in their job or environment, and voted apart"
            rows.append(("environments", apart))
        ranks = [joined for node in self._sweep.nodes for joined in node.ranks]
        tested = {(joined.host, device.id) for joined in ranks for device in joined.devices}
        present = {(joined.host, device.id): device for joined in ranks for device in joined.host_devices}
        for title, keys in (("tested", tested & present.keys()), ("not tested", present.keys() - tested)):
            if names := Counter(sorted(present[key].name or key[1] for key in keys)):
                rows.append((title, "; ".join(f"{times:,} × {name}" for name, times in names.items())))
        rows += [("note", note) for note in dict.fromkeys(note for joined in ranks for note in joined.notes)]
        return rows + [("injected", spec) for spec in self.state.injected]

    def lines_before_the_facts(self) -> list[str]:
        rows: list[tuple[str, ...]] = [("node", "verdict", "rounds", "differing", "why")]
        num_matches = 0
        for node, judged in self._judged.items():
            num_matches += judged.verdict is Verdict.MATCH
            if num_matches <= _MATCHES_LISTED:
                why = self._in_brief(node) + (f" (see {self._deciding[node].folder})" if node in self._deciding else "")
                counts = f"{node.rounds_compared:,}", f"{len(node.dissent):,}"
                is_open = not is_settled(self.state, node, judged)
                rows.append(
                    (node.title, "none yet" if is_open else str(judged.verdict), *counts, "" if is_open else why)
                )
        if num_matches > _MATCHES_LISTED:
            rows.append((f"{num_matches - _MATCHES_LISTED:,} more", "match", "", "", ""))
        return as_table(rows)

    def finding(self, final: Present) -> Present | None:
        nodes, verdict = self._sweep.nodes, self.judgement.verdict
        if self.state.ended or verdict is Verdict.FAULTY:
            return None
        if verdict is not Verdict.DIVERGED:
            if not (outliers := [node for node in nodes if node.dissent]):
                return self._waiting_for_nodes(final)
            reason = f"Digests differ on {count(len(outliers), 'node')}. {final.reason}"
            final = replace(final, status=Verdict.DIVERGED, host=names_of(outliers, len(nodes)), reason=reason)
        if final.life == "killed":  # No pairing will follow.
            return replace(final, action="pair it with a healthy node, or sweep again")
        return replace(final, status="investigating", action="wait for the verdict")

    def _waiting_for_nodes(self, final: Present) -> Present | None:
        """If nothing else is going on."""
        nodes, missing = self._sweep.nodes, self._missing()
        if final.life != "running" or not missing or any(node.is_connected and not node.ended for node in nodes):
            return None
        action = "start `pairing worker` there; a node is given up at --timeout"
        reason = f"{self.progress()[2].capitalize()}. The sweep cannot end before all have joined."
        return replace(final, status="joining", host=names_of(missing, len(nodes)), reason=reason, action=action)

    def _missing(self) -> list[Node]:
        return [node for node in self._sweep.nodes if not (node.is_connected or node.ended)]

    def so_far(self, liveness: Liveness) -> tuple[str, str]:
        nodes, reason = self._sweep.nodes, f"{self.progress()[2].capitalize()}."
        reason += f" It is still waiting for {names_of(missing, len(nodes))}." if (missing := self._missing()) else ""
        status = "running" if any(node.rounds_compared for node in nodes) else "waiting"
        return status, f"{reason} The sweep is not over, so no node is yet a match."

    def host_named(self, name: str) -> str:
        return next((node.title for node in self._sweep.nodes if node.name == name), name)

    def progress(self) -> tuple[int, int | None, str]:
        """In rounds, over all nodes."""
        nodes, planned = self._sweep.nodes, rounds_of(self.state).planned
        counts = {
            "finished": sum(bool(node.ended and not node.failure) for node in nodes),
            "running": sum(node.is_connected and not node.ended for node in nodes),
            "not joined": len(self._missing()),
            "failed": sum(bool(node.failure) for node in nodes),
            "differing": sum(bool(node.dissent) for node in nodes),
            "being paired": 2 * sum(not each.ended for each in self._sweep.pairings),
        }
        doing = ", ".join(f"{number:,} {what}" for what, number in counts.items() if number)
        return sum(node.rounds_done for node in nodes), planned and planned * len(nodes), f"nodes: {doing}"

    def news_in(self, event: Event) -> tuple[str, dict[str, object]] | None:
        if isinstance(event, Dissent) and len((node := self._sweep.nodes[event.node]).dissent) == 1:
            return "a node differs", {"node": node.title, "round": event.round}
        return None

    def tiles(self, liveness: Liveness, now: Present) -> Iterable[Tile]:
        (done, planned, doing), state, latest = self.progress(), self.state, self._sweep.latest
        goal = f"{count(rounds_of(state).planned or 0, 'round')} each" if planned else f"a run of {state.job.duration}"
        # Each node has the whole duration, from when it begins.
        began = [node.began or math.inf for node in self._sweep.nodes if not node.ended]
        seconds = max(latest.time - max(began, default=0), 0) if latest else 0
        value, lines = f"{count(len(self._judged), 'node')}, {goal}", [doing.removeprefix("nodes: ")]
        yield progress_tile(state, value, lines, done / (planned or math.inf), seconds)

    def figures(self, liveness: Liveness) -> dict[str, Any]:
        """All nodes by rounds."""
        rounds = rounds_of(self.state)
        last = max(rounds.planned or 1, *(node.rounds_done for node in self._judged))
        width = -(-last // _MOST_COLUMNS)

        def mark(first: int, times: int) -> tuple[int, str]:
            where = rounds.describe(first) if width == 1 else f"{times:,} of rounds {first:,} to {first + width - 1:,}"
            return first, f"differs in {where}"

        def row(node: Node) -> dict[str, Any]:
            doing = "finished" if node.ended else "running" if node.is_connected else "not joined"
            is_judged = self.state.ended or not liveness.is_alive or self._needs_attention(node)
            columns = Counter((place - 1) // width for place in node.dissent)
            return {
                "name": node.title,
                "state": liveness.nodes.get(node.name) or (self._judged[node].verdict if is_judged else doing),
                "done": node.rounds_done,
                "compared": node.rounds_compared,
                "marks": [mark(column * width + 1, times) for column, times in columns.items()],
                "links": [asdict(_link(each)) for each in node.pairings],
            }

        return {"rounds": {"last": last, "width": width, "nodes": list(map(row, self._judged))}}

    def fields(self) -> dict[str, Any]:
        """Those that tell of a mismatch are the gravest node's pairing's."""
        gravest, nodes = self._outcome(next(iter(self._judged))), list(map(self._result_of, self._judged))
        return (gravest.result if gravest else {}) | {"nodes": nodes, "rounds_covered": coverage_of_sweep(self.state)}

    def _result_of(self, node: Node) -> NodeResult:
        judged, outcome = self._judged[node], self._outcome(node)
        # A node that differs only from wrong ones has made no error.
        rate = ErrorRate(node.rounds_compared, 0 if judged.verdict is Verdict.MATCH else len(node.dissent))
        return NodeResult(
            host=node.host,
            name=node.name,
            verdict=judged.verdict,
            reason=judged.reason,
            culprit=judged.culprit and culprit_result(judged.culprit),
            devices=[device.id for device in node.devices],
            rounds=vars(rate) | {"interval": rate.interval},
            pairings=[each.folder for each in node.pairings],
            reproducer=outcome.result.get("reproducer") if outcome else None,
        )

    def measures(self) -> Iterable[Measure]:
        judged, labels = self._judged, ("node", *HOST_LABELS)
        nodes = {(node.name, node.host, node.host): node for node in judged}
        verdicts = {(*who, each): each is judged[node].verdict for who, node in nodes.items() for each in Verdict}
        yield Measure("node_verdict", "1 for each node's verdict so far.", (*labels, "verdict"), verdicts)
        compared = {who: node.rounds_compared for who, node in nodes.items()}
        yield Measure("node_rounds_total", "A node's rounds that were compared.", labels, compared)
        differing = {who: len(node.dissent) for who, node in nodes.items()}
        yield Measure("node_rounds_differing_total", "Those that were not the majority's.", labels, differing)

    def csv_rows(self) -> Iterable[tuple[str, Iterable[object]]]:
        for node, judged in self._judged.items():
            counts = node.rounds_compared, len(node.dissent)
            yield "nodes", (node.name, node.host, judged.verdict, *counts, judged.reason)
            for place, digest in node.dissent.items():
                yield "differing_rounds", (node.name, place, f"0x{digest:016x}")

    def tested(self) -> Iterable[Tested]:
        for node, judged in self._judged.items():
            counts = {"rounds compared": node.rounds_compared, "rounds differing": len(node.dissent)}
            is_odd = any(each.ended and each.ended.odd_side is each.role_of(node) for each in node.pairings)
            devices = [(each.host, device) for each in node.ranks for device in each.devices]
            sighted = devices if is_odd and not judged.culprit else []
            facts = node.rounds_compared, len(node.dissent), counts, sighted, node.number, node.core
            yield Tested(node.title, node.ranks, judged, judged.culprit, "rounds", *facts)

    def inner_runs(self) -> list[str]:
        return [each.folder for each in self._sweep.pairings]

    def unfinished_runs(self) -> list[str]:
        return [each.folder for each in self._sweep.pairings if not each.ended]

    def finish_reading(self, read: Callable[[str], tuple[RunState, RunFolder]]) -> None:
        for pairing in self._sweep.pairings:
            with suppress(UsageError):  # It may have been killed before that folder had an event.
                if not pairing.ended:
                    self.state.apply(outcome_of(pairing, *read(pairing.folder)))


def _link(pairing: Pairing) -> Hyperlink:
    return Hyperlink(f"pairing {pairing.number}", f"#{pairing.folder}")
