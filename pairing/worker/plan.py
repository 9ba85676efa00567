"""What a worker tells the processes that it starts."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict

from pairing.config.job import Job
from pairing.config.network import Rendezvous
from pairing.probe.keys import Role, Workload
from pairing.protocol import pairing_pb2 as pb
from pairing.worker.link import Deliver, Endpoint, Link, Timeouts

PLAN_FILE = "plan.json"
EXIT_FILE = "exit"


class Plan(BaseModel):
    model_config = ConfigDict(frozen=True)

    job: Job
    role: Role
    paired: bool
    workload: Workload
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

    def connect(self, hello: pb.Hello, deliver: Deliver) -> Link:
        return Link(self.endpoint, hello, self.timeouts, deliver)
