"""What the outputs show of a sweep."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pairing.errors import UsageError
from pairing.record import Event, Record
from pairing.report.facts import as_table
from pairing.report.liveness import Liveness, Present
from pairing.report.metrics import HOST_LABELS
from pairing.report.panels import Table, Tile
from pairing.report.result import culprit_result
from pairing.report.run_view import Measure, Rows, RunView, Tested
from pairing.report.schema import CulpritNode, OperatorRate
from pairing.report.tiles import share_done
from pairing.store.folder import RunFolder
from pairing.store.state import RunState
from pairing.sweep.disputes import Disputes
from pairing.sweep.jobs import rounds_of
from pairing.sweep.node_panels import bad_nodes, rounds_by_node
from pairing.sweep.node_table import deciding_pairing, error_rate_of, node_table, progress_of_sweep, sweep_facts
from pairing.sweep.node_verdicts import coverage_of_sweep, judge_nodes
from pairing.sweep.nodes import sweep_of
from pairing.sweep.outcomes import outcome_of
from pairing.sweep.sweep_events import Dissent
from pairing.text import count
from pairing.verdict.judgement import Verdict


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
    has_steps, result_fields, mode = False, _Fields, "sweep"
    csv_headers = {
        "nodes": ("node", "host", "verdict", "rounds_compared", "rounds_differing", "reason"),
        "differing_rounds": ("node", "round", "digest"),
    }

    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._sweep = sweep_of(state)

    def blame_rows(self) -> Rows:
        yield from super().blame_rows()
        pairing = deciding_pairing(*next(iter(judge_nodes(self.state).items())), Disputes(self._sweep))
        yield from pairing.ended.facts if pairing and pairing.ended else ()

    def answer_panels(self, now: Present) -> Iterable[Table]:
        return [bad_nodes(self.state, now.is_over)]

    def details(self) -> list[tuple[str, str]]:
        return list(sweep_facts(self.state))

    def lines_before_the_facts(self) -> list[str]:
        return as_table(node_table(self.state))

    def finding(self, final: Present) -> Present | None:
        if self.judgement.verdict is not Verdict.DIVERGED or self.state.ended:
            return None
        if final.life == "killed":  # No pairing will follow.
            return replace(final, action="pair it with a healthy node, or sweep again")
        return replace(final, status="investigating", action="wait for the verdict")

    def so_far(self, liveness: Liveness) -> tuple[str, str]:
        status = "running" if any(node.rounds_compared for node in self._sweep.nodes) else "waiting"
        return status, f"{self.progress()[2].capitalize()}. The sweep is not over, so no node is yet a match."

    def host_named(self, name: str) -> str:
        return name

    def progress(self) -> tuple[int, int | None, str]:
        return progress_of_sweep(self.state)

    def news_in(self, event: Event) -> tuple[str, dict[str, object]] | None:
        if isinstance(event, Dissent) and len((node := self._sweep.nodes[event.node]).dissent) == 1:
            return "a node differs", {"node": node.title, "round": event.round}
        return None

    def tiles(self, liveness: Liveness, now: Present) -> Iterable[Tile]:
        (done, planned, doing), state, latest = self.progress(), self.state, self._sweep.latest
        goal = f"{count(rounds_of(state).planned or 0, 'round')} each" if planned else f"a run of {state.job.duration}"
        share = share_done(state, done / planned if planned else 0, latest)
        return [
            Tile("Progress", f"{count(len(self._sweep.nodes), 'node')}, {goal}", [doing.removeprefix("nodes: ")], share)
        ]

    def figures(self, liveness: Liveness) -> dict[str, Any]:
        return {"rounds": rounds_by_node(self.state, liveness)}

    def fields(self) -> dict[str, Any]:
        """Those that tell of a mismatch are the gravest node's pairing's."""
        disputes, nodes, gravest = Disputes(self._sweep), list[NodeResult](), dict[str, Any]()
        for node, judgement in judge_nodes(self.state).items():
            pairing, rate = deciding_pairing(node, judgement, disputes), error_rate_of(node, judgement)
            found = pairing.ended.result if pairing and pairing.ended else {}
            gravest = gravest if nodes else found
            result = NodeResult(
                host=node.host,
                name=node.name,
                verdict=judgement.verdict,
                reason=judgement.reason,
                culprit=judgement.culprit and culprit_result(judgement.culprit),
                devices=[device.id for device in node.devices],
                rounds=vars(rate) | {"interval": rate.interval},
                pairings=[each.folder for each in node.pairings],
                reproducer=found.get("reproducer"),
            )
            nodes.append(result)
        return gravest | {"nodes": nodes, "rounds_covered": coverage_of_sweep(self.state)}

    def measures(self) -> Iterable[Measure]:
        judged, labels = judge_nodes(self.state), ("node", *HOST_LABELS)
        nodes = {(node.name, node.host, node.host): node for node in judged}
        verdicts = {(*who, each): each is judged[node].verdict for who, node in nodes.items() for each in Verdict}
        yield Measure("node_verdict", "1 for each node's verdict so far.", (*labels, "verdict"), verdicts)
        compared = {who: node.rounds_compared for who, node in nodes.items()}
        yield Measure("node_rounds_total", "A node's rounds that were compared.", labels, compared)
        differing = {who: len(node.dissent) for who, node in nodes.items()}
        yield Measure("node_rounds_differing_total", "Those that were not the majority's.", labels, differing)

    def csv_rows(self) -> Iterable[tuple[str, Iterable[object]]]:
        for node, judged in judge_nodes(self.state).items():
            yield (
                "nodes",
                (node.name, node.host, judged.verdict, node.rounds_compared, len(node.dissent), judged.reason),
            )
            for place, digest in node.dissent.items():
                yield "differing_rounds", (node.name, place, f"0x{digest:016x}")

    def tested(self) -> Iterable[Tested]:
        for node, judged in judge_nodes(self.state).items():
            counts = {"rounds compared": node.rounds_compared, "rounds differing": len(node.dissent)}
            is_odd = any(each.ended and each.ended.odd_side is each.role_of(node) for each in node.pairings)
            sighted = [(each.host, each.device) for each in node.ranks] if is_odd and not judged.culprit else []
            facts = node.rounds_compared, len(node.dissent), counts, sighted, node.number, node.core
            yield Tested(node.title, node.ranks, judged, judged.culprit, "rounds", *facts)

    def inner_runs(self) -> list[str]:
        return [each.folder for each in self._sweep.pairings]

    def finish_reading(self, read: Callable[[str], tuple[RunState, RunFolder]]) -> None:
        for pairing in self._sweep.pairings:
            with suppress(UsageError):  # It may have been killed before that folder had an event.
                if not pairing.ended:
                    self.state.apply(outcome_of(pairing, *read(pairing.folder)))
