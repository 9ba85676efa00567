"""The groups of flags that commands share. Help shows them in this order, with those that most people need first."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Group, Parameter
from cyclopts.help import DefaultFormatter, HelpPanel
from rich.console import Console, ConsoleOptions

from pairing.config.comparison import Comparison, ComparisonOptions, PresetOptions, RoundCount, RunOptions, StepOptions
from pairing.config.job import InputOptions, NodeOptions, RoundOptions, TrainingOptions
from pairing.config.network import PageOptions, Security, ServerOptions
from pairing.config.options import Options
from pairing.config.presets import with_config

JsonFlag = Annotated[bool, Parameter(name="--json")]


class OutputOptions(Options):
    out: Path | None = None
    """A new folder for the run's events, result and logs. By default one under runs/."""
    as_json: JsonFlag = False
    """Print the result object alone on standard output."""
    junit: Path | None = None
    """Also write the verdict to this file as JUnit XML."""


_TITLES = (
    "Parameters",
    "Run",
    "Output",
    "Model and data",
    "Training",
    "Comparison",
    "On each node",
    "Coordinator",
    "Security",
)
GROUPS = {title: Group(title, sort_key=order) for order, title in enumerate(_TITLES)}


def _flags(title: str) -> Parameter:
    return Parameter(name="*", group=GROUPS[title])


def _show_those_for_a_trace(console: Console, options: ConsoleOptions, panel: HelpPanel) -> None:
    panel.entries = [each for each in panel.entries if not _FOR_A_TRACE.isdisjoint(each.names)]
    DefaultFormatter()(console, options, panel)


_FOR_A_TRACE = {"--steps", "--max-steps", "--allow", "--inject", "--device"}
_OF_A_TRACE = Parameter(name="*", group=Group("Run", sort_key=1, help_formatter=_show_those_for_a_trace))


class _GroupsOfFlags:
    def given(self) -> dict[str, Any]:
        return {name: getattr(group, name) for group in vars(self).values() for name in group.model_fields_set}


@Parameter(name="*")
@dataclass(frozen=True)
class JobFlags(_GroupsOfFlags):
    run: Annotated[RunOptions, _flags("Run")] = field(default_factory=RunOptions)
    step: Annotated[StepOptions, _flags("Run")] = field(default_factory=StepOptions)
    count: Annotated[RoundCount, _flags("Run")] = field(default_factory=RoundCount)
    rounds: Annotated[RoundOptions, _flags("Run")] = field(default_factory=RoundOptions)
    inputs: Annotated[InputOptions, _flags("Model and data")] = field(default_factory=InputOptions)
    training: Annotated[TrainingOptions, _flags("Training")] = field(default_factory=TrainingOptions)
    comparison: Annotated[ComparisonOptions, _flags("Comparison")] = field(default_factory=ComparisonOptions)
    node: Annotated[NodeOptions, _flags("On each node")] = field(default_factory=NodeOptions)
    preset: Annotated[PresetOptions, _flags("Run")] = field(default_factory=PresetOptions)


@Parameter(name="*")
@dataclass(frozen=True)
class TraceJobFlags(_GroupsOfFlags):
    """For a job that a trace decides. It takes no preset, and its help leaves out what the trace already says."""

    run: Annotated[RunOptions, _OF_A_TRACE] = field(default_factory=RunOptions)
    step: Annotated[StepOptions, _OF_A_TRACE] = field(default_factory=StepOptions)
    count: Annotated[RoundCount, _OF_A_TRACE] = field(default_factory=RoundCount)
    rounds: Annotated[RoundOptions, _OF_A_TRACE] = field(default_factory=RoundOptions)
    inputs: Annotated[InputOptions, _OF_A_TRACE] = field(default_factory=InputOptions)
    training: Annotated[TrainingOptions, _OF_A_TRACE] = field(default_factory=TrainingOptions)
    comparison: Annotated[ComparisonOptions, _OF_A_TRACE] = field(default_factory=ComparisonOptions)
    node: Annotated[NodeOptions, _OF_A_TRACE] = field(default_factory=NodeOptions)


SecurityFlags = Annotated[Security, _flags("Security")]
PageFlags = Annotated[PageOptions, _flags("Coordinator")]
OutputFlags = Annotated[OutputOptions, _flags("Output")]
ConfigFlag = Annotated[
    Path | None, Parameter(group=GROUPS["Run"], help="A TOML file of job options. Flags override it.")
]
UserCommand = Annotated[tuple[str, ...], Parameter(parse=False)]


@Parameter(name="*")
@dataclass(frozen=True)
class RunFlags:
    """For the commands that start a coordinator."""

    job: JobFlags = field(default_factory=JobFlags)
    config: ConfigFlag = None
    server: Annotated[ServerOptions, _flags("Coordinator")] = field(default_factory=ServerOptions)
    output: OutputFlags = field(default_factory=OutputOptions)

    def asked(self, default_preset: str | None = None, is_sweep: bool = False) -> Comparison:
        return with_config(self.job.given(), self.config, default_preset, is_sweep)


RUN, JOB, TRACE_JOB, OUTPUT, SECURITY = RunFlags(), JobFlags(), TraceJobFlags(), OutputOptions(), Security()
PAGE = PageOptions()
