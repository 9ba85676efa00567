"""What the outputs show of a diff: the first site beyond rounding, every site's ratio, and what was left out."""

import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pairing.compare.criterion import BUG_RATIO, ROUNDING_RATIO
from pairing.diff.diff_events import DiffState, Site
from pairing.diff.diff_rules import figure
from pairing.probe.keys import Phase, Role, layer_of
from pairing.record import Record
from pairing.report.liveness import Liveness, Present
from pairing.report.panels import Card, Table
from pairing.report.run_view import Measure, Rows, RunView
from pairing.report.schema import Figure
from pairing.store.handshake import in_environment
from pairing.store.state import RunState
from pairing.text import count, some_of
from pairing.verdict.rules import length_of

_PASSES = {
    "forward": (Phase.INIT, Phase.INPUT, Phase.FORWARD),
    "backward": (Phase.BACKWARD, Phase.GRADIENT, Phase.REDUCED),
    "update": (Phase.UPDATE,),
}
_SITES_NAMED, _SITES_IN_A_TABLE = 3, 30


class Uncompared(Record):
    """`share` is of all tensors. `sites` has, for each side, those that it alone has."""

    tensors: int
    share: float
    sites: dict[Role, list[str]]


class UnclearSite(Record):
    phase: Phase
    site: str
    ratio: Figure
    doubt: str | None


class _DiffFields(Record):
    ratios: dict[Phase, dict[str, Figure]] = {}
    unclear: list[UnclearSite] = []
    not_compared: Uncompared | None = None
    precision: str | None = None
    resolution: float | None = None


class DiffView(RunView):
    result_fields = _DiffFields
    csv_headers = {"ratios": ("step", "phase", "site", "ratio")}
    passes_if = "is within rounding"

    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._diff = state.part(DiffState)

    @property
    def subject(self) -> str:
        sides = (f"{command} (the {role})" for role in reversed(Role) if (command := self._command_of(role)))
        return " against ".join(sides) or "two commands"

    def answer_rows(self) -> Rows:
        if not ((first := self.state.findings.first) and (found := first.mismatch.departure)):
            return
        yield "site", f"{first.mismatch.phase} {first.mismatch.site}"
        for role in Role:
            if place := " at ".join(filter(None, [found.operators.get(role), found.sources.get(role)])):
                yield f"on the {role}", place
        if found.pattern:
            yield "pattern", found.pattern
        yield from (("also seen", remark) for remark in found.remarks)
        beyond = [each for each in self._diff.sites.values() if each.is_beyond]
        if others := [
            each for each in beyond if (each.phase, each.name) != (first.mismatch.phase, first.mismatch.site)
        ]:
            yield "also beyond", some_of([f"{each.phase} {each.name}" for each in others], _SITES_NAMED)

    def answer_panels(self, now: Present) -> Iterable[Card]:
        return [Card("The first site beyond rounding", list(self.answer_rows()))]

    def details(self) -> list[tuple[str, str]]:
        return list(self._details())

    def _details(self) -> Iterator[tuple[str, str]]:
        state, diff = self.state, self._diff
        for name, site in self._worst_by_pass().items():
            yield f"worst {name}", f"{figure(site.worst)} × rounding, at {site.name}" if site.worst else "equal bits"
        if unclear := diff.unclear:
            yield "unclear", some_of([f"{each.phase} {each.name}" for each in unclear], _SITES_NAMED)
        if tensors := state.findings.compared.overall().tensors:
            yield "compared", f"{count(tensors, 'tensor')}, {length_of(state)}"
        if (left := self._uncompared()).tensors:
            yield "not compared", f"{left.share:.0%} of the tensors: {'; '.join(_lone_sites(left))}"
        if diff.precisions:
            yield "precision", " and ".join(diff.precisions)
        if diff.resolution:
            yield "too small to see", f"an error under about {diff.resolution:.1g} times a typical tensor's size"
        for name, (ours, theirs) in state.handshake.differences(in_environment).items():
            if name in ("torch", "device", "threads"):
                yield name, f"{ours} on the reference, {theirs} on the suspect"
        yield from (("note", note) for note in diff.notes)

    def so_far(self, liveness: Liveness) -> tuple[str, str]:
        if not (steps := self.state.training.steps):
            return "waiting", "No step has been compared yet."
        return "running", f"Nothing was beyond rounding in {count(steps, 'step')}. The run is not over."

    def tables(self) -> Iterable[Table]:
        worst = sorted(self._diff.sites.values(), key=lambda each: -each.worst)[:_SITES_IN_A_TABLE]
        rows = [(each.phase, each.name, figure(each.worst), _standing(each)) for each in worst if each.worst]
        caption = "A ratio is a site's error as a multiple of what rounding explains, in its worst step."
        yield Table("ratios", "The largest ratios", rows, ("Phase", "Site", "Ratio", "It is"), caption)
        alone = [(role, site) for role, sites in self._uncompared().sites.items() for site in sites]
        caption = "The next tensor that both sides have still depends on these."
        yield Table("not-compared", "Not compared", alone, ("Only on the", "Site"), caption)

    def figures(self, liveness: Liveness) -> dict[str, Any]:
        def point(site: Site) -> list[object]:
            return [layer_of(site.name), min(site.worst, 1e30), f"{site.phase} {site.name}"]

        sites = self._diff.sites.values()
        points = {name: [point(each) for each in sites if each.phase in phases] for name, phases in _PASSES.items()}
        ratios = {"passes": points, "limits": [ROUNDING_RATIO, BUG_RATIO]} if sites else None
        return {"ratios": ratios, "plots": None}  # The suspect's loss comes of the reference's values, not its own.

    def fields(self) -> dict[str, Any]:
        diff, ratios = self._diff, dict[Phase, dict[str, float]]()
        for site in diff.sites.values():
            ratios.setdefault(site.phase, {})[site.name] = site.worst
        return {
            "mode": self.state.job.mode,
            "ratios": ratios,
            "unclear": [
                UnclearSite(phase=x.phase, site=x.name, ratio=x.worst, doubt=x.doubt and x.doubt.cause)
                for x in diff.unclear
            ],
            "not_compared": self._uncompared(),
            "precision": " and ".join(diff.precisions) or None,
            "resolution": diff.resolution,
        }

    def measures(self) -> Iterable[Measure]:
        worst = {(name,): site.worst for name, site in self._worst_by_pass().items()}
        return [Measure("rounding_ratio", "A diff's worst error, as a multiple of rounding.", ("pass",), worst)]

    def csv_rows(self) -> Iterable[tuple[str, Iterable[object]]]:
        for site in self._diff.sites.values():
            yield from (("ratios", (step, site.phase, site.name, ratio)) for step, ratio in site.by_step.items())

    def commands(self, trace: Path) -> str:
        return shlex.join(["pairing", "diff", *map(self._command_of, Role)]) + "\n"

    def _command_of(self, role: Role) -> str:
        return next((each.environment.get("command", "") for each in self.state.handshake.ranks[role].values()), "")

    def _worst_by_pass(self) -> dict[str, Site]:
        sites = {name: [x for x in self._diff.sites.values() if x.phase in phases] for name, phases in _PASSES.items()}
        return {name: max(each, key=lambda site: site.worst) for name, each in sites.items() if each}

    def _uncompared(self) -> Uncompared:
        tensors, compared = self._diff.num_one_sided, self.state.findings.compared.overall().tensors
        sites = {role: list(dict.fromkeys(site for _, site in each)) for role, each in self._diff.one_sided.items()}
        return Uncompared(tensors=tensors, share=tensors / max(tensors + compared, 1), sites=sites)


def _lone_sites(left: Uncompared) -> Iterator[str]:
    of_both = [site for site in left.sites.get(Role.REFERENCE, ()) if site in left.sites.get(Role.SUSPECT, ())]
    for role, sites in left.sites.items():
        if own := [site for site in sites if site not in of_both]:
            yield f"only the {role} has {some_of(own, _SITES_NAMED)}"
    if of_both:
        yield f"shapes, calls or the optimizer's state do not pair up at {some_of(of_both, _SITES_NAMED)}"


def _standing(site: Site) -> str:
    if site.is_unclear:
        return f"unclear: {site.doubt.cause}" if site.doubt else "unclear"
    return "beyond rounding" if site.is_beyond else "rounding"
