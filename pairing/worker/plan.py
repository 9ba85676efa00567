"""What a worker tells the processes that it starts."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict

from pairing.config.options import Job
from pairing.probe.keys import Role
from pairing.worker.link import Endpoint, Timeouts
from pairing.workload.rendezvous import Rendezvous

PLAN_FILE = "plan.json"
EXIT_FILE = "exit"


class Plan(BaseModel):
    model_config = ConfigDict(frozen=True)

    job: Job
    role: Role
    paired: bool
    worker: str
    endpoint: Endpoint
    timeouts: Timeouts
    rendezvous: Rendezvous = Rendezvous()
    node: int = 0
    checkpoints: Path = Path()
    resume_step: int = 0
    resume_digests: tuple[int, ...] = ()
    command_line: str = ""
    """A script's command, for the handshake."""
    record: Path | None = None
    """A folder for each rank of the built-in job to write its stream to."""
