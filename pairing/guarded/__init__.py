"""Guards for your own training job. The callbacks are in `pairing.guarded.transformers` and `.lightning`."""

from pairing.guarded.own_loop import Guarded
from pairing.guards.alarms import Alarm

__all__ = ["Alarm", "Guarded"]
