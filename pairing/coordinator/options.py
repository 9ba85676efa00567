"""The options of a coordinator, as against those of the job that it hands out."""

from pathlib import Path

from pairing.job.options import Duration, Options


class Hosting(Options):
    http: str = "127.0.0.1:0"
    """HOST:PORT for /metrics and /healthz. Port 0 takes a free one."""
    name: str | None = None
    """The `pair` label of the metrics. By default the run folder's name."""
    trace: Path | None = None
    """A trace of the same job from `pairing record`. As a third witness, it outvotes a repeatable fault."""
    timeout: Duration = "10m"
    """End the run when no rank has reached a new probe for this long."""
    reconnect: Duration = "15s"
    """How long a broken connection may take to come back."""
