"""How a kernel's result is checked."""

from enum import StrEnum


class Route(StrEnum):
    """All but the first are what a watch calls `reroute`."""

    REPEAT = "repeat"
    SHUFFLE = "shuffle"
    FLOAT64 = "float64"
    WITHOUT_NANS = "without-nans"
    """A job that has gone to NaN gives nothing to judge, so its call is tried with other values in their place."""
