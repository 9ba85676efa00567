"""Pins some sources for a rerun, and finds the fewest that remove a divergence."""

from bisect import bisect_left
from collections.abc import Callable

from pairing.check.lines.line_origin import LineOrigin
from pairing.check.logged_runs import PIN_OF
from pairing.script.launch.instruments import LaunchOptions, Pin
from pairing.script.launch.runner import Outcome


def pinned(attach: LaunchOptions, pins: list[Pin], like: Outcome, line: LineOrigin | None = None) -> LaunchOptions:
    """A generator starts as it did in the launch that this is to be `like`. The clock stops for that `line`."""
    starts = {pin.value: like.options.scratch.folder for pin in pins if pin in PIN_OF.values()}
    stopped = [*attach.pins.stopped_clocks, *(line.clock_lines if line and Pin.CLOCK in pins else ())]
    return attach.with_pins(
        names=[*attach.pins.names, *pins], starts_as=attach.pins.starts_as | starts, stopped_clocks=stopped
    )


def fewest_that_suffice(candidates: list[Pin], suffice: Callable[[list[Pin]], bool]) -> list[Pin]:
    """Usually one pin; several where their causes meet in one probe. Earlier candidates are preferred."""
    if candidates and suffice(candidates[:1]):
        return candidates[:1]
    if len(candidates) < 2 or not suffice(candidates):
        return []
    needed: list[Pin] = []
    while candidates:
        # The shortest prefix that suffices ends in a pin that is needed.
        last = bisect_left(range(len(candidates) - 1), True, key=lambda n: suffice([*needed, *candidates[: n + 1]]))
        needed.append(candidates[last])
        candidates = candidates[:last] if last and not suffice(needed) else []
    return needed
