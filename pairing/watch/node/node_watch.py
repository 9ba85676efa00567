"""`pairing watch` on one node: runs the job, and keeps its agent in touch with a coordinator for as long as it can."""

import math
import secrets
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue

import structlog

from pairing.config.job import MAX_RANKS
from pairing.errors import UsageError
from pairing.hardware.inventory import host_name
from pairing.pair.protocol import pairing_pb2 as pb
from pairing.pair.protocol.wire import PROTOCOL, announce
from pairing.pair.worker.link import Endpoint, Link, Timeouts
from pairing.pair.worker.node import mark_faulty
from pairing.script.launch.runner import boot_variables
from pairing.verdict.judgement import EXIT_CODES, Verdict
from pairing.watch.job.channel import Settings
from pairing.watch.messages import WATCHER, Order
from pairing.watch.node.agent import Agent
from pairing.watch.node.job_process import JobProcess
from pairing.watch.serving import OwnCoordinator, WatchPlan
from pairing.watch.watch_events import Acted, JobEnded, Unwatched

log = structlog.get_logger()
_TICK_SECONDS, _REPORT_SECONDS = 0.1, 1
_OF_ITS_OWN, _OF_ANOTHER_NODE = Timeouts(silent=math.inf, broken=3), Timeouts(silent=60, broken=15)
_SECONDS_TO_JOIN, _SECONDS_TO_JOIN_IN_A_HURRY = 120, 10
_SECONDS_OF_SILENCE = 10
_SECONDS_FOR_LAST_TOTALS, _SECONDS_FOR_LAST_SAMPLES = 1, 120


@dataclass
class NodeEnd:
    job_code: int = 0
    verdict_code: int = 0
    headline: str = ""
    result: str = ""
    folder: Path | None = None
    """If this node served the coordinator."""
    why_unwatched: str = ""

    @property
    def exit_code(self) -> int:
        is_convicted = self.verdict_code == EXIT_CODES[Verdict.FAULTY]
        if is_convicted or (self.verdict_code == EXIT_CODES[Verdict.DIVERGED] and not self.job_code):
            return self.verdict_code
        return self.job_code


class NodeWatch:
    def __init__(self, plan: WatchPlan) -> None:
        self._plan, self._end = plan, NodeEnd()
        self._inbox: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._link: Link | None = None
        self._own: OwnCoordinator | None = None
        self._stopper: threading.Thread | None = None
        self._began, self._reported = time.monotonic(), 0.0
        self._job_ended: float | None = None
        self._has_said_goodbye = self._is_silent = False

    def run(self, command: Sequence[str], variables: dict[str, str], *, quiet: bool) -> NodeEnd:
        """An error before the job has started is raised. After that, none is."""
        variables = variables | boot_variables()
        with tempfile.TemporaryDirectory(prefix="pairing-", ignore_cleanup_errors=True) as scratch:
            self._agent = Agent(Path(scratch), self._plan.budget, self._inbox.put, self._send, self._stop_the_job)
            variables |= Settings(self._agent.lines.name, scratch, self._plan.budget).as_variable()
            self._own = OwnCoordinator.if_it_is_ours(self._plan)
            self._job = JobProcess(command, variables, partial(self._inbox.put, self._on_interrupt), quiet=quiet)
            threading.Thread(target=self._await_the_job, daemon=True).start()
            try:
                self._connect()
                while self._link:
                    with suppress(Empty):
                        self._inbox.get(timeout=_TICK_SECONDS)()
                    self._tick()
            except Exception as error:
                self._stand_down(f"Pairing raised {type(error).__name__}: {error}")
            self._agent.close()
            if self._own and self._end.why_unwatched:
                self._own.dismiss()
            self._end.job_code = self._job.wait()
            if self._stopper:
                self._stopper.join()
        if self._own:
            self._end.folder = self._own.finish(is_answering=not self._is_silent)
        return self._end

    def _await_the_job(self) -> None:
        self._job.wait()
        self._inbox.put(self._on_end_of_job)

    def _on_end_of_job(self) -> None:
        self._job_ended = time.monotonic()
        self._agent.note_end_of_job()

    def _on_interrupt(self) -> None:
        self._stand_down("it was interrupted before its last checks were over")

    def _connect(self) -> None:
        def deliver(message: pb.Message) -> None:
            self._inbox.put(partial(self._on_message, link, message))

        hello = pb.Hello(
            protocol=PROTOCOL, role=WATCHER, worker=secrets.token_hex(8), host=host_name(), num_nodes=MAX_RANKS
        )
        endpoint = self._own.endpoint if self._own else Endpoint(str(self._plan.address), self._plan.security)
        timeouts = _OF_ITS_OWN if self._own else Timeouts(_SECONDS_TO_JOIN, _SECONDS_TO_JOIN)
        self._link = link = Link(endpoint, hello, timeouts, deliver)
        link.start()
        self._has_said_goodbye = False
        self._agent.introduce()

    def _send(self, message: pb.Message) -> None:
        if link := self._link:
            link.send(message)

    def _tick(self) -> None:
        if not (link := self._link):
            return None
        now, agent, ended = time.monotonic(), self._agent, self._job_ended
        if not self._own and link.has_connected:
            link.timeouts = _OF_ANOTHER_NODE
        elif not self._own and (ended or agent.has_hits) and now > self._began + _SECONDS_TO_JOIN_IN_A_HURRY:
            return self._on_loss(f"cannot reach the coordinator at {self._plan.address}")
        if self._own and self._is_silent != (is_silent := link.seconds_silent > _SECONDS_OF_SILENCE):
            self._is_silent = is_silent
            log.warning("the job is no longer watched: the coordinator is silent" if is_silent else "watched again")
        if self._is_silent and ended:
            return self._stand_down("its coordinator went silent")
        is_done = ended and not self._has_said_goodbye and self._has_the_last_word(now - ended)
        if is_done or (now > self._reported + _REPORT_SECONDS and not self._is_silent):
            self._reported = now
            agent.report()
        if is_done:
            self._has_said_goodbye = True
            self._send(announce(JobEnded(exit_code=self._job.wait())))
        return None

    def _has_the_last_word(self, waited: float) -> bool:
        """Whether the ranks' last totals have come, and their last samples have been judged."""
        has_totals = not self._agent.has_ranks or waited > _SECONDS_FOR_LAST_TOTALS
        return self._inbox.empty() and has_totals and (self._agent.is_idle or waited > _SECONDS_FOR_LAST_SAMPLES)

    def _on_message(self, link: Link, message: pb.Message) -> None:
        if link is not self._link:
            return
        if message.HasField("part"):
            self._agent.on_part(message.part)
        elif message.HasField("event"):
            self._obey(Order.model_validate_json(message.event))
        elif link.is_lost or not self._has_said_goodbye:
            self._on_loss(message.end.headline.removeprefix("INCONCLUSIVE: "))
        else:
            self._end.verdict_code = max(self._end.verdict_code, message.end.exit_code)
            self._end.headline, self._link = message.end.headline, None

    def _obey(self, order: Order) -> None:
        if order.what == "convicted":
            self._end.verdict_code = EXIT_CODES[Verdict.FAULTY]
            if order.text:
                mark_faulty(order.text)
        elif order.what == "result":
            self._end.result = order.text
        elif order.what == "stop":
            self._stop_the_job(order.text)
        else:
            self._agent.obey(order)

    def _stop_the_job(self, why: str) -> None:
        if not (self._stopper or self._job_ended):
            self._agent.obey(Order(what="stop"))
            self._stopper = threading.Thread(target=self._job.stop)
            self._stopper.start()
            self._send(announce(Acted(action="stopped", detail=why)))

    def _on_loss(self, why: str) -> None:
        """A node that has lost another's coordinator starts one of its own."""
        if self._own:
            return self._stand_down(why)
        log.warning("this node now watches itself alone", why=why)
        if self._link:
            self._link.close()
        try:
            self._own = OwnCoordinator(self._plan.alone())
        except (UsageError, OSError) as error:
            return self._stand_down(f"{why}, and it could start no coordinator of its own: {error}")
        return self._connect()

    def _stand_down(self, why: str) -> None:
        log.warning("the job is no longer watched", why=why)
        self._end.why_unwatched = why
        if link := self._link:
            link.send(announce(Unwatched(why=why)))
            time.sleep(_TICK_SECONDS)
            link.close()
        self._link = None
