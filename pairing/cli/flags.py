"""The groups of flags that commands share."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from pairing.config.options import Job, Options
from pairing.coordinator.options import ServerOptions
from pairing.protocol.security import Security


class Output(Options):
    out: Path | None = None
    """A new folder for the run's events, result and logs. By default one under runs/."""
    as_json: Annotated[bool, Parameter(name="--json")] = False
    """Print the result object alone on standard output."""
    junit: Path | None = None
    """Also write the verdict to this file as JUnit XML."""


JobFlags = Annotated[Job, Parameter(name="*", group="Job")]
ServerFlags = Annotated[ServerOptions, Parameter(name="*", group="Coordinator")]
SecurityFlags = Annotated[Security, Parameter(name="*", group="Security")]
OutputFlags = Annotated[Output, Parameter(name="*", group="Output")]
ConfigFlag = Annotated[Path | None, Parameter(group="Job", help="A TOML file of job options. Flags override it.")]
UserCommand = Annotated[tuple[str, ...], Parameter(parse=False)]

JOB, SERVER, OUTPUT, SECURITY = Job(), ServerOptions(), Output(), Security()
