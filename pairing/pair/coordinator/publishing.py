"""Keeps a run's page and metrics up: beside its coordinator, or from its folder alone."""

import asyncio
import signal
import socket
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from pathlib import Path

import structlog
from prometheus_client import CollectorRegistry, write_to_textfile

from pairing.config.network import Address, PageOptions
from pairing.config.options import parse_duration
from pairing.config.secrets import TOKEN_VARIABLE
from pairing.errors import UsageError
from pairing.pair.coordinator import web
from pairing.pair.coordinator.runs import TICK_SECONDS, Stops
from pairing.report.liveness import Liveness, read_liveness
from pairing.report.metrics import RunCollector
from pairing.store.folder import RunFolder
from pairing.store.state import RunState
from pairing.verdict.rules import judge

log = structlog.get_logger()
NO_TOKEN = f"off loopback the page needs a token, so only /metrics can be read; set {TOKEN_VARIABLE}"
_TEXTFILE_SECONDS = 10
_PAGE_SECONDS = 2.5


@contextmanager
def stop_signals() -> Iterator[Stops]:
    received: Stops = []
    under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])):
            earlier = signal.signal(
                number, lambda got, _: received.append((signal.Signals(got).name, time.monotonic()))
            )
            stack.callback(signal.signal, number, earlier)
        yield received


def check_page_options(options: PageOptions, token: str) -> None:
    if options.http_token and not token:
        raise UsageError(f"--http-token needs a token; set {TOKEN_VARIABLE}")
    if (textfile := options.textfile) and not textfile.parent.is_dir():
        raise UsageError(f"--textfile {textfile}: there is no folder {textfile.parent}")


@asynccontextmanager
async def published(
    state: RunState,
    folder: Path,
    liveness: Callable[[], Liveness],
    bound: tuple[socket.socket, Address],
    options: PageOptions,
    token: str,
) -> AsyncIterator[web.Site]:
    (listener, address), registry = bound, CollectorRegistry()
    registry.register(RunCollector(state, liveness, options.name or folder.resolve().name))
    site = web.Site(state, folder, liveness, registry, web.Access.of(address, token, is_strict=options.http_token))
    async with AsyncExitStack() as stack:
        stack.push_async_callback((await site.serve(listener)).cleanup)
        if options.textfile:
            stack.callback(asyncio.create_task(_keep_writing(options.textfile, registry)).cancel)
        yield site


async def linger(state: RunState, site: web.Site, options: PageOptions, signals: Stops) -> None:
    """Lets Prometheus, and a page that is open, fetch the last values."""
    await site.tell_the_end()
    seconds = _PAGE_SECONDS if time.monotonic() - site.last_viewed < _PAGE_SECONDS else 0
    if options.linger and not signals:
        log.info("ended; still serving", verdict=judge(state).verdict, linger=options.linger)
        seconds = parse_duration(options.linger)
    deadline, num_signals = time.monotonic() + seconds, len(signals)
    while time.monotonic() < deadline and len(signals) == num_signals:
        await asyncio.sleep(TICK_SECONDS)


async def publish_folder(folder: RunFolder, options: PageOptions, token: str, signals: Stops) -> None:
    """Follows a run that another process writes. With no --linger, it goes on after the end, until a signal."""
    check_page_options(options, token)
    stored = folder.follow()
    state, bound = RunState.of(iter(stored.__next__, None)), web.bind(Address.parse(options.http, "--http"))
    if not (bound[1].is_loopback or token):
        log.warning(NO_TOKEN)
    now = read_liveness(folder)
    async with published(state, folder.path, lambda: now, bound, options, token) as site:
        log.info("listening", page=f"http://{bound[1].for_others()}/", out=str(folder.path))
        while not signals:
            now = read_liveness(folder)  # First, so that a run that ends meanwhile is not taken for killed.
            for event in iter(stored.__next__, None):
                state.apply(event)
            if not now.is_alive:
                state.stop()
                if options.linger:
                    await linger(state, site, options, signals)
                    break
            await asyncio.sleep(TICK_SECONDS)


async def _keep_writing(textfile: Path, registry: CollectorRegistry) -> None:
    def write() -> None:
        try:
            write_to_textfile(str(textfile), registry)
        except OSError as error:
            log.warning("cannot write the metrics", textfile=str(textfile), why=error.strerror)

    try:
        while True:
            write()
            await asyncio.sleep(_TEXTFILE_SECONDS)
    finally:
        write()
