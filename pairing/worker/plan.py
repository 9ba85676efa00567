"""What a worker tells the processes that it starts."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict

from pairing.job.keys import Role
from pairing.job.options import Job
from pairing.worker.link import Dial, Patience

PLAN_FILE = "plan.json"
EXIT_FILE = "exit"


class Plan(BaseModel):
    model_config = ConfigDict(frozen=True)

    job: Job
    role: Role
    paired: bool
    worker: str
    dial: Dial
    patience: Patience
    command_line: str = ""
    """A script's command, for the handshake."""
    record: Path | None = None
    """A folder for each rank of the built-in job to write its stream to."""
