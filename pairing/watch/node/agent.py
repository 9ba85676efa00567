"""Stands between a node's ranks and the coordinator: adds up their totals, keeps their cases, and runs the testers."""

import math
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

from pairing.attribution.requests import Bounds, HasNans, Parcel, Problem
from pairing.attribution.tester_process import TesterProcess
from pairing.hardware.inventory import Device, host_name
from pairing.operators.vetted import is_vetted
from pairing.pair.protocol import pairing_pb2 as pb
from pairing.pair.protocol.wire import Assembler, announce, in_parts
from pairing.probe.keys import Phase, Role, WorkloadKind
from pairing.record import Record
from pairing.sampling.routes import Route
from pairing.store.handshake import Joined
from pairing.watch.job.channel import Check
from pairing.watch.messages import (
    CallFile,
    CannotCorrect,
    Correcting,
    FetchCase,
    GaveUp,
    Order,
    RankHello,
    RankMessage,
    RankTotals,
    Recomputed,
    Weights,
)
from pairing.watch.node.rank_lines import RankLine, RankLines
from pairing.watch.node.sample_judge import SampleJudge
from pairing.watch.watch_events import Acted, Checking, Hit, NodeChecked, Unwatched

_ROOM_FOR_A_TESTER = 2 << 30
"""On a GPU: for its context, and for a case's tensors several times over."""
_UNSEEN_SHOWN = 8


class Agent:
    """Its methods run on one thread. Other threads hand work to that one through `post`."""

    def __init__(
        self,
        folder: Path,
        budget: float,
        post: Callable[[Callable[[], object]], None],
        send: Callable[[pb.Message], None],
        stop_the_job: Callable[[str], None],
    ) -> None:
        self._folder, self._post, self._send, self._stop_the_job = folder, post, send, stop_the_job
        self.lines = RankLines(lambda line, message: post(partial(self._on_rank, line, message)))
        self._judge = SampleJudge(folder, budget)
        self._open: set[RankLine] = set()
        self._ranks: dict[int, RankLine] = {}
        self._earlier, self._earlier_steps = Checking(), Counter[int]()
        """Of processes that others have taken the place of."""
        self._hits: dict[int, tuple[Hit, CallFile]] = {}
        self._no_hit_until: dict[tuple[str, Route], float] = {}
        """For the routes that begin with a sample. The ranks keep the same for the others."""
        self._standing: list[Order] = []
        self._testers: dict[tuple[int, int | None], TesterProcess] = {}
        self._assemblers: dict[tuple[int, int | None], Assembler] = defaultdict(Assembler)
        self._num_cases = self._num_judged = self._num_waiting = 0
        self._is_correcting = self._has_job_ended = self._has_lost_float64 = self._has_gone_to_nan = False

    @property
    def has_hits(self) -> bool:
        return bool(self._hits)

    @property
    def is_idle(self) -> bool:
        return not self._num_waiting

    @property
    def has_ranks(self) -> bool:
        return bool(self._open)

    def note_end_of_job(self) -> None:
        self._has_job_ended = True
        self._judge.hurry()

    def introduce(self) -> None:
        """To a coordinator that takes another's place."""
        for line in self._ranks.values():
            self._tell(_joined(_hello_of(line)))
        for hit, _ in self._hits.values():
            self._tell(hit)

    def report(self) -> None:
        totals = {rank: line.totals for rank, line in self._ranks.items() if line.totals}
        work = sum(
            (each.work for each in totals.values()), self._earlier + Checking(runs={Check.REROUTE: self._num_judged})
        )
        steps = self._earlier_steps + Counter({rank: each.steps for rank, each in totals.items()})
        unseen = list(dict.fromkeys(name for each in totals.values() for name in each.unseen))[:_UNSEEN_SHOWN]
        is_whole = not (self._has_lost_float64 or any(line.has_given_up for line in self._ranks.values()))
        is_active = is_whole and any(line.hello for line in self._open)
        self._tell(NodeChecked(steps=max(steps.values(), default=0), is_active=is_active, work=work, unseen=unseen))

    def obey(self, order: Order) -> None:
        if order.what == "release":
            self._release_testers()
        elif order.what == "discard":
            if kept := self._hits.pop(order.case, None):
                (self._folder / kept[1].file).unlink(missing_ok=True)
        else:
            self._is_correcting |= order.what == "correct"
            if order.what == "resume":
                self._no_hit_until |= {(order.op, route): time.monotonic() + order.seconds for route in Route}
            if order.what in ("stop", "mute", "mute-replicas") and order.ranks is None and order not in self._standing:
                self._standing.append(order)
            for line in self._open:
                if line.hello and (order.ranks is None or line.hello.rank in order.ranks):
                    line.tell(order)

    def on_part(self, part: pb.Part) -> None:
        address = part.rank, part.place if part.HasField("place") else None
        if request := self._assemblers[address].add(part):
            work = self._work_on(request, *address)
            threading.Thread(target=lambda: list(map(self._send, in_parts(work(), *address))), daemon=True).start()

    def close(self) -> None:
        self.lines.close()
        self._judge.close()
        self._release_testers()

    def _tell(self, message: Record) -> None:
        self._send(announce(message))

    def _on_rank(self, line: RankLine, message: RankMessage | None) -> None:
        match message:
            case None:
                self._open.discard(line)
            case RankHello():
                self._admit(line, message)
            case RankTotals():
                line.totals = message
            case CallFile(route=Route.FLOAT64):
                self._num_waiting += 1
                then = partial(self._on_judged, line, message)
                self._judge.add(message, _hello_of(line).launch, lambda answer: self._post(partial(then, answer)))
            case CallFile():
                self._suspect(line, message)
            case Recomputed() | Weights():
                self._tell(message.model_copy(update={"rank": _hello_of(line).rank}))
            case Correcting():
                self._tell(Acted(action="correcting", step=message.step, detail=message.op))
            case CannotCorrect():
                self._stop_the_job(message.why)
            case GaveUp():
                line.has_given_up, who = True, f"rank {line.hello.rank}" if line.hello else "a process of the job"
                self._tell(Unwatched(why=f"{who} stopped checking after an error in Pairing ({message.why})"))

    def _admit(self, line: RankLine, hello: RankHello) -> None:
        if (earlier := self._ranks.get(hello.rank)) and earlier.totals:
            self._earlier += earlier.totals.work.model_copy(update={"kernels": 0, "kernels_checked": 0})
            self._earlier_steps[hello.rank] += earlier.totals.steps
        line.hello, self._ranks[hello.rank] = hello, line
        self._open.add(line)
        self._tell(_joined(hello))
        for order in self._standing:
            line.tell(order)
        if self._is_correcting:
            self._stop_the_job("it restarted on the same device, and its first step could not be verified")

    def _on_judged(self, line: RankLine, sample: CallFile, answer: Parcel) -> None:
        self._num_waiting -= 1
        line.tell(Order(what="judged"))
        name, dtype = sample.description["name"], sample.tensors[len(sample.description["inputs"])][0]
        route = None
        if isinstance(answer, Bounds):
            self._num_judged += answer.beyond is not None
            if answer.beyond is None and not is_vetted(name, dtype):
                line.tell(Order(what="mute", op=name, routes=[Route.FLOAT64]))
            route = Route.FLOAT64 if (answer.beyond if is_vetted(name, dtype) else answer.far_beyond) else None
        elif isinstance(answer, HasNans):
            # Gradients overflow in a healthy float16 job. Its forward pass does not.
            self._has_gone_to_nan |= sample.phase is Phase.FORWARD
            route = Route.WITHOUT_NANS if self._has_gone_to_nan and is_vetted(name, dtype) else None
        elif isinstance(answer, Problem) and not self._num_judged and not self._has_lost_float64:
            self._has_lost_float64 = True
            self._tell(Unwatched(why=f"no hit could be tested, and no sample judged, since {answer.detail}"))
        if route and time.monotonic() > self._no_hit_until.get((name, route), 0):
            self._no_hit_until[name, route] = math.inf
            self._suspect(line, sample.model_copy(update={"route": route}))
        else:
            (self._folder / sample.file).unlink(missing_ok=True)

    def _suspect(self, line: RankLine, call: CallFile) -> None:
        hello, self._num_cases = _hello_of(line), self._num_cases + 1
        hit = Hit(
            check=Check.REPEAT if call.route is Route.REPEAT else Check.REROUTE,
            site=call.description["name"],
            rank=hello.rank,
            device=call.device or Device(**hello.machine["device"]),
            case=self._num_cases,
            **call.model_dump(include={"route", "step", "phase", "source", "place"}),
        )
        self._hits[self._num_cases] = hit, call
        self._tell(hit)

    def _work_on(self, request: Parcel, rank: int, place: int | None) -> Callable[[], Parcel]:
        if not (line := self._ranks.get(rank)):
            return partial(Problem, detail="this node has no such rank")
        if (tester := self._testers.get((rank, place))) is None:
            free = line.totals.free_bytes if line.totals and not self._has_job_ended else None
            if free is not None and free < _ROOM_FOR_A_TESTER:
                return partial(Problem, detail=f"the job leaves only {free >> 20:,} MiB of its GPU free")
            tester = self._testers[rank, place] = TesterProcess(_hello_of(line).launch, place)
        if not isinstance(request, FetchCase):
            return partial(tester.ask, request)
        try:
            call = self._hits[request.number][1]
            return partial(tester.ask, call.read(self._folder, is_to_be_judged=False))
        except (KeyError, OSError):
            return partial(Problem, detail="its saved inputs are gone")

    def _release_testers(self) -> None:
        while self._testers:
            self._testers.popitem()[1].close()


def _hello_of(line: RankLine) -> RankHello:
    assert line.hello, "a rank introduces itself first"
    return line.hello


def _joined(hello: RankHello) -> Joined:
    facts = {"role": Role.SUSPECT, "rank": hello.rank, "num_ranks": hello.num_ranks, "host": host_name()}
    return Joined.model_validate(hello.machine | facts | {"workload": WorkloadKind.SCRIPT})
