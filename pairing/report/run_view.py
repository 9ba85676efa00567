"""What each kind of run adds to the terminal, the page, the result, the metrics and the exports."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

from pairing.attribution.attributions import attributions_of
from pairing.attribution.in_words import describe_progress
from pairing.config.secrets import public_line
from pairing.hardware.inventory import Device
from pairing.probe.keys import Role
from pairing.record import Event, Record
from pairing.report.attribution_rows import attribution_rows
from pairing.report.facts import coverage_rows, culprit_row, measurement_rows
from pairing.report.liveness import Liveness, Present
from pairing.report.panels import Card, Table, Tile
from pairing.report.tiles import side_tile, step_tiles
from pairing.store.folder import RunFolder
from pairing.store.handshake import Joined
from pairing.store.state import RunState
from pairing.verdict.judgement import Culprit, Judgement
from pairing.verdict.rules import rules_of

Rows = Iterable[tuple[str, str]]


class Measure(NamedTuple):
    """A metric. One whose name ends in `_total` is a counter."""

    name: str
    help: str
    labels: tuple[str, ...]
    samples: Mapping[Any, float]


@dataclass(frozen=True)
class Tested:
    """A side or a node, for the records that are kept by device."""

    name: str
    ranks: tuple[Joined, ...]
    judgement: Judgement
    culprit: Culprit | None
    """If that is this one."""
    unit: Literal["steps", "rounds"]
    compared: int
    wrong: int
    measurements: Mapping[str, int]
    sighted: Sequence[tuple[str, Device]] = ()
    """The hosts and devices that gave an odd result once, which is no conviction."""
    node: int | None = None
    core: int | None = None


def view_for(state: RunState) -> "RunView":
    view: RunView = state.kind.view(state)
    return view


class RunView:
    """A kind of run overrides what it has to add."""

    has_steps: ClassVar[bool] = True
    """Then its steps, losses and mismatches are shown, plotted and exported."""
    has_bundle: ClassVar[bool] = True
    """Otherwise its inner runs have."""
    result_fields: ClassVar[type[Record] | None] = None
    """The schema of what `fields` adds to the result."""
    csv_headers: ClassVar[Mapping[str, Sequence[str]]] = {}
    passes_if: ClassVar[str] = "repeats bit for bit"
    """The name of its case in JUnit."""
    heat: str | None = None
    """What the map by layer counts, if there is one."""

    def __init__(self, state: RunState) -> None:
        self.state, self.rules = state, rules_of(state)

    @cached_property
    def judgement(self) -> Judgement:
        return self.rules.judge()

    @property
    def title(self) -> str:
        return self.state.kind

    @property
    def subject(self) -> str:
        return self.state.workload.name

    def blame_rows(self) -> Rows:
        """Which device and operator erred, and how that is known."""
        culprit, with_names = self.judgement.culprit, self.state.with_names
        if culprit:
            yield culprit_row(culprit)
        yield from ((with_names(name), with_names(text)) for name, text in attribution_rows(self.state, culprit))

    def evidence_rows(self) -> list[tuple[str, str]]:
        rows, inner = list(self.blame_rows()), "" if self.has_bundle else " in each pairing's folder"
        if self.judgement.culprit:
            rows.append(("for the vendor", f"`pairing report . --bundle`, in the run folder, writes bundle.zip{inner}"))
        return rows

    def answer_rows(self) -> Rows:
        return ()

    def answer_panels(self, now: Present) -> Iterable[Card | Table]:
        return ()

    def details(self) -> list[tuple[str, str]]:
        """All facts but those that answer the reader's question."""
        return [*measurement_rows(self.state, self.judgement), *coverage_rows(self.state, self.judgement)]

    def lines_before_the_facts(self) -> list[str]:
        return []

    def lines_after_the_facts(self) -> list[str]:
        return []

    def finding(self, final: Present) -> Present | None:
        """What to show in place of the verdict, such as a mismatch whose tests are still to come."""
        return None

    @property
    def is_stepping_unsupervised(self) -> bool:
        """Whether steps are due from a job that nothing times out. It may pause for good reasons, or hang."""
        return False

    def so_far(self, liveness: Liveness) -> tuple[str, str]:
        """The status and the reason of a run that has found nothing yet."""
        if not (steps := self.state.training.steps):
            return "waiting", "No step has been compared yet, so nothing is known about this node."
        if self.state.interruptions and "loading" in liveness.nodes.values():
            return "restarting", f"It is loading, to resume. {steps:,} steps were done before."
        if not self.state.compares:
            return "training", f"Unpaired, at step {steps:,}. Nothing is being compared."
        return "running", f"{steps:,} steps agree. The run is not over, so this is not yet a match."

    def host_named(self, name: str) -> str:
        """One of the `nodes` of its liveness."""
        return self.state.hosts(Role(name))

    def progress(self) -> tuple[int, int | None, str]:
        """For the bar: what is done, what is planned, and what is going on."""
        state, step = self.state, self.state.training.last_step
        status = [f"loss {loss:.3f}" for loss in step.losses.values()][:1] if step else ["starting"]
        if step and state.compares:
            status.append(f"{state.findings.mismatched.overall().tensors:,} mismatches")
        if found := attributions_of(state).under_way:
            status = [f"attribution: {describe_progress(found)}"]
        return state.training.steps, state.workload.planned_steps if step else None, ", ".join(status) or "training"

    def news_in(self, event: Event) -> tuple[str, dict[str, object]] | None:
        """A warning for the log, with its fields."""
        return None

    def tiles(self, liveness: Liveness, now: Present) -> Iterable[Tile]:
        culprit = self.judgement.culprit
        for role in self.state.kind.roles:
            yield side_tile(self.state, role, liveness, now, culprit if culprit and culprit.role is role else None)
        yield from step_tiles(self.state)

    def tables(self) -> Iterable[Table]:
        return ()

    def figures(self, liveness: Liveness) -> dict[str, Any]:
        """For the page's own scripts."""
        return {}

    def fields(self) -> dict[str, Any]:
        """Of the result."""
        return {}

    @property
    def mode(self) -> str:
        """As the metrics label it."""
        return self.state.job.mode if self.state.compares else "train"

    def measures(self) -> Iterable[Measure]:
        return ()

    def csv_rows(self) -> Iterable[tuple[str, Iterable[object]]]:
        return ()

    def tested(self) -> Iterable[Tested]:
        role = self.state.kind.roles[-1]
        return [self._side(role, self.state.hosts(role))]

    def about(self) -> object:
        """Several runs that are about the same one thing count once in a device's record."""
        return None

    def commands(self, trace: Path) -> str:
        """Those that run the same again."""
        return f"{public_line(self.state.started.command_line)}\n"

    def inner_runs(self) -> list[str]:
        """The run folders within this one."""
        return []

    def unfinished_runs(self) -> list[str]:
        """Those of them whose outcome is not yet on its own record."""
        return []

    def finish_reading(self, read: Callable[[str], tuple[RunState, RunFolder]]) -> None:
        """After a kill, adds what its inner runs had stored by then."""

    def _side(self, role: Role, name: str) -> Tested:
        findings, culprit = self.state.findings, self.judgement.culprit
        counts = {"steps compared": findings.steps_compared, "tensors compared": findings.compared.overall().tensors}
        counts["tensors mismatched"] = findings.mismatched_overall().tensors
        ranks, wrong = (
            tuple(self.state.handshake.ranks[role].values()),
            max(findings.steps_mismatched, bool(findings.first)),
        )
        culprit = culprit if culprit and culprit.role is role else None
        return Tested(name, ranks, self.judgement, culprit, "steps", max(findings.steps_compared, wrong), wrong, counts)
