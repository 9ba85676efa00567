"""Guards for your own training loop."""

from pairing.guards.alarms import Alarm
from pairing.guards.own_loop import Guarded

__all__ = ["Alarm", "Guarded"]
