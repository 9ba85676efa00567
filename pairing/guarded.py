"""Guards for your own training loop."""

from pairing.guards.own_loop import Guarded
from pairing.store.events import Alarm

__all__ = ["Alarm", "Guarded"]
