"""Watches one call of a function, in this process."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import NoReturn

from pairing.attach.hooks import hooked
from pairing.attach.recording import Recorder, zoom_for
from pairing.attach.source import Source
from pairing.job.watch import Watch


class _Stop(BaseException):
    """Not an Exception, so that the function's own handlers let it through."""


def _stop() -> NoReturn:
    raise _Stop


def watch_call(function: Callable[[], object], watch: Watch) -> None:
    """Whatever tensors the function returns are probed too, at the site `return`."""
    with ExitStack() as stack, suppress(_Stop):
        source = Source(lambda source, device: Recorder(watch, source, device, zoom, _stop))
        stack.callback(source.close)
        stack.enter_context(hooked(lambda: source))
        zoom = zoom_for(watch, stack)
        source.leave_module("return", 0, function())
