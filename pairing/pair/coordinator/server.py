"""Runs a coordinator from opening its ports to closing them."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractContextManager, AsyncExitStack, ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

import structlog

from pairing.config.network import Address, Security, ServerOptions
from pairing.pair.coordinator import web
from pairing.pair.coordinator.publishing import NO_TOKEN, check_page_options, linger, published, stop_signals
from pairing.pair.coordinator.resuming import can_restart, resume
from pairing.pair.coordinator.runs import Check, PairedRun, Run, Stops
from pairing.pair.coordinator.service import Service
from pairing.pair.coordinator.trace_vote import open_voting_trace
from pairing.report.liveness import REFRESH_SECONDS, Liveness, keep_liveness
from pairing.report.outputs import write_outputs
from pairing.store.events import Started
from pairing.store.folder import Journal, RunFolder, check_unused
from pairing.verdict.rules import judge

log = structlog.get_logger()

RunContext = Callable[[Journal, Address], AbstractContextManager[Check | None]]
"""Something that lives as long as the run, such as local workers or a progress bar."""


@dataclass(frozen=True)
class Coordinator:
    started: Started
    server: ServerOptions
    listen: Address
    token: str
    out: Path | None
    security: Security = field(default_factory=Security)
    begin: Callable[[Journal], Run] | None = None
    """For a run that is no pair."""

    def run(self, *contexts: RunContext) -> Journal:
        check_page_options(self.server, self.token)
        if not self.server.resume:
            check_unused(self.out)
        attempt: Coordinator | None = self
        with stop_signals() as signals:
            while attempt:
                journal, attempt = asyncio.run(attempt._run(contexts, signals))
        return journal

    async def _run(self, contexts: tuple[RunContext, ...], signals: Stops) -> "tuple[Journal, Coordinator | None]":
        """Returns the run as it ended, and the coordinator that is to resume it, if any."""
        server = self.server
        trace = open_voting_trace(server.trace) if server.trace and not self.begin else None
        service = Service(self.token)
        listener, http = web.bind(Address.parse(server.http, "--http"))
        address = service.bind(self.listen, self.security)
        if server.resume:
            journal = resume(server.resume, self.started, self.out)
        else:
            journal = Journal(RunFolder.create(self.out), self.started, write_outputs)
        state, path = journal.state, journal.folder.path
        run = self.begin(journal) if self.begin else PairedRun(journal, server, trace)
        service.router_for = run.router_for

        def liveness() -> Liveness:
            will_restart = bool(state.ended) and server.restarts > 0 and can_restart(state) and not signals
            return replace(run.liveness(), is_restarting=will_restart)

        if not (http.is_loopback or server.http_token or self.security.token()):
            log.warning(NO_TOKEN)
        async with AsyncExitStack() as stack:
            await service.server.start()
            stack.push_async_callback(service.stop)
            site = await stack.enter_async_context(
                published(state, path, liveness, (listener, http), server, self.token)
            )
            stack.callback(asyncio.create_task(_keep_storing(journal, liveness)).cancel)
            log.info("listening", page=f"http://{http.for_others()}/", grpc=str(address), out=str(path))
            with ExitStack() as entered:
                checks = [entered.enter_context(context(journal, address)) for context in contexts]
                await run.supervise(signals, list(filter(None, checks)))
                restart = liveness().is_restarting
                keep_liveness(journal.folder, liveness() if restart else None)
                await run.shut_down(restart)
            if not restart:
                await linger(state, site, server, signals)
                return journal, None
        log.warning("restarting", why=judge(state).reason)
        again = server.model_copy(update={"resume": path, "restarts": server.restarts - 1, "http": str(http)})
        return journal, replace(self, server=again, listen=address, out=None)


async def _keep_storing(journal: Journal, liveness: Callable[[], Liveness]) -> None:
    while not journal.state.ended:
        keep_liveness(journal.folder, liveness())
        await asyncio.sleep(REFRESH_SECONDS)
