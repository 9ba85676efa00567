"""The options of a coordinator, as against those of the job that it hands out."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from pairing.config.options import Duration, Options


class ServerOptions(Options):
    http: str = "127.0.0.1:0"
    """HOST:PORT for the live page, /metrics and /healthz. Port 0 takes a free one."""
    http_token: bool = False
    """Require the token there too, as a bearer token or as the password."""
    linger: Duration | None = None
    """Keep serving this long after the end, so that the last values are scraped."""
    textfile: Path | None = None
    """Also write the metrics to this .prom file, for node-exporter."""
    name: str | None = None
    """The `pair` label of the metrics. By default the run folder's name."""
    trace: Path | None = None
    """A trace of the same job from `pairing record`. As a third trace, it outvotes a repeatable fault."""
    resume: Path | None = None
    """Go on with the run in this folder, from its last checkpoint. Its job and findings are kept."""
    restarts: Annotated[int, Field(ge=0)] = 0
    """Resume by itself this often, after a crash or a stall."""
    timeout: Duration = "10m"
    """End the run when no rank has reached a new probe for this long. Loading, scoring and reruns get at least 30m."""
    reconnect: Duration = "15s"
    """How long a broken connection may take to come back."""
