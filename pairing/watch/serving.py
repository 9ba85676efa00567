"""A watch's coordinator is a process of its own, so that nothing that befalls it can reach the job or its exit code."""

import json
import os
import secrets
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from subprocess import PIPE, Popen, TimeoutExpired
from typing import Self

from pairing.config.comparison import Comparison
from pairing.config.network import Address, PageOptions, Security, ServerOptions
from pairing.config.options import parse_duration
from pairing.config.secrets import TOKEN_VARIABLE
from pairing.errors import UsageError
from pairing.hardware.inventory import host_name
from pairing.pair.coordinator.server import Coordinator
from pairing.pair.worker.link import Endpoint
from pairing.record import Record
from pairing.store.events import Started
from pairing.store.folder import Journal, fresh_path
from pairing.store.kinds import RunKind
from pairing.watch.watch_events import OnFault, WatchBegan
from pairing.watch.watch_run import WatchRun

_SECONDS_TO_END = 15


class WatchPlan(Record):
    budget: float
    on_fault: OnFault
    address: Address | None
    """The coordinator of a job on several nodes."""
    security: Security
    page: PageOptions
    out: Path | None
    command_line: tuple[str, ...]
    token: str = ""

    def alone(self) -> Self:
        """For a node that has lost the coordinator. The shared one's folder and port are not its to take."""
        out = self.out and self.out.with_name(f"{self.out.name}-{host_name().replace('/', '-')}")
        own = {"address": None, "security": Security(), "page": PageOptions(textfile=self.page.textfile)}
        return self.model_copy(update=own | {"out": fresh_path() if out and out.exists() else out})


class OwnCoordinator:
    def __init__(self, plan: WatchPlan, claim: socket.socket | None = None) -> None:
        # Other users of this machine can reach its loopback too.
        token = plan.token or ("" if plan.address or plan.page.http_token else secrets.token_urlsafe())
        command = [sys.executable, "-P", "-m", "pairing", "watch", "--as-coordinator"]
        self._process = Popen(command, stdin=PIPE, stdout=PIPE, start_new_session=True, text=True)
        self._claim, self._linger = claim, parse_duration(plan.page.linger) if plan.page.linger else 0
        assert self._process.stdin and self._process.stdout
        print(plan.model_copy(update={"token": token}).model_dump_json(), file=self._process.stdin, flush=True)
        answer = json.loads(self._process.stdout.readline() or '{"error": "the coordinator could not start"}')
        if "error" in answer:
            raise UsageError(answer["error"])
        os.environ[TOKEN_VARIABLE] = token
        self._folder = Path(answer["folder"])
        self.endpoint = Endpoint(str(plan.address or answer["address"]), plan.security)

    @classmethod
    def if_it_is_ours(cls, plan: WatchPlan) -> Self | None:
        """The node that has the address serves it. Among one host's processes, the UDP port of that number decides."""
        if not plan.address:
            return cls(plan)
        try:
            family, kind, *_, place = socket.getaddrinfo(plan.address.host, plan.address.port, type=socket.SOCK_DGRAM)[
                0
            ]
            (claim := socket.socket(family, kind)).bind(place)
        except OSError:
            return None
        return cls(plan, claim)

    def dismiss(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()

    def finish(self, *, is_answering: bool) -> Path:
        """Returns its run folder."""
        self.dismiss()
        with suppress(TimeoutExpired):
            self._process.wait(self._linger + _SECONDS_TO_END if is_answering else 0)
        self._process.kill()
        self._process.wait()
        return self._folder


def serve() -> None:
    """The plan comes on standard input. When that closes, the node that started this has left."""
    plan, has_left = WatchPlan.model_validate_json(sys.stdin.readline()), threading.Event()

    def await_the_end_of_input() -> None:
        os.read(0, 1)
        has_left.set()

    @contextmanager
    def announce(journal: Journal, address: Address) -> Iterator[None]:
        print(json.dumps({"address": str(address), "folder": str(journal.folder.path)}), flush=True)
        yield

    threading.Thread(target=await_the_end_of_input, daemon=True).start()
    listen = plan.address or Address("127.0.0.1", 0)
    if not listen.is_loopback:  # A host's own name often stands for its loopback there.
        listen = Address("::" if ":" in listen.host else "0.0.0.0", listen.port)
    started = Started(job=Comparison(), kind=RunKind.WATCH, command_line=plan.command_line)
    began = WatchBegan(budget=plan.budget, on_fault=plan.on_fault)
    begin = partial(WatchRun, began=began, expects_others=bool(plan.address), has_left=has_left.is_set)
    try:
        Coordinator(started, ServerOptions(**vars(plan.page)), listen, plan.token, plan.out, plan.security, begin).run(
            announce
        )
    except UsageError as error:
        print(json.dumps({"error": str(error)}))
