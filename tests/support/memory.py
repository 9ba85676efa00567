"""A whole run in this process. The coordinator and the ranks are the real ones, with threads for processes,
queues for gRPC, and shared lists for collectives."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path
from queue import SimpleQueue
from unittest.mock import patch

import torch
from pydantic import TypeAdapter

from pairing.attribution.requests import Capture
from pairing.attribution.tester import OperatorTester
from pairing.builtin.devices import open_device
from pairing.builtin.inputs import load_inputs
from pairing.builtin.mesh import Mesh
from pairing.config.comparison import Comparison
from pairing.config.job import AnyJob, Job
from pairing.config.network import ServerOptions
from pairing.diff.diff_source import DiffSource
from pairing.pair.coordinator.router import Router
from pairing.pair.coordinator.supervisor import WorkerSupervisor
from pairing.pair.coordinator.trace_vote import open_voting_trace
from pairing.pair.protocol import pairing_pb2 as pb
from pairing.pair.protocol.wire import MAX_FRAME_BYTES, PROTOCOL, Mailbox
from pairing.pair.worker.link import Endpoint, Plan, Timeouts
from pairing.pair.worker.rank import run_rank
from pairing.pair.worker.script_rank import join_the_pair
from pairing.pair.worker.work import paired_launch, report_on, rerun
from pairing.probe.collectives import Group
from pairing.probe.keys import WorkloadKind
from pairing.report.outputs import write_outputs
from pairing.report.summary import summary
from pairing.script.hooks.torch_hooks import hooked
from pairing.script.launch.runner import CommandRunner, Outcome
from pairing.script.probes.operator_trace import OperatorTrace
from pairing.script.probes.sink import Sink
from pairing.script.probes.source import Source
from pairing.store.events import Started
from pairing.store.folder import Journal, RunFolder
from pairing.store.kinds import RunKind
from pairing.verdict.rules import judge
from tests.support.commands import Run
from tests.support.devices import GPU, NUM_GPUS

DEADLINE_SECONDS = 240
BRIEF = {"attribution_budget": "0.01s"}
"""For faults that never show again. Attribution then takes one short round."""
this_rank = threading.local()
"""Its `role` and `number`, for a test that breaks one rank."""


class MemoryLink:
    def __init__(self, network, hello, deliver):
        self.progress, self.position = 0, ""
        self._network, self._hello, self._deliver = network, hello, deliver
        self._mailbox, self._inbox = Mailbox(), SimpleQueue()

    def start(self):
        self._network.spawn(lambda: [self._deliver(message) for message in iter(self._inbox.get, None)])
        with self._network.lock:
            self._connection = self._network.router.admit(self._hello)
            self._connection.on_post = self._collect
            self._collect()

    def send(self, message):
        with self._network.lock:
            self._mailbox.post(message)
            self._network.router.receive(self._connection, self._count(self._mailbox.next_frame()))

    def close(self):
        self._inbox.put(None)

    def _collect(self):
        while self._connection.mailbox.has_unsent:
            for message in self._mailbox.open(self._count(self._connection.mailbox.next_frame())):
                self._inbox.put(message)

    def _count(self, frame):
        assert frame.ByteSize() <= MAX_FRAME_BYTES
        self._network.router.wire_bytes += frame.ByteSize()
        return frame


@dataclass(frozen=True)
class ThreadGroup(Group):
    slots: list = field(default_factory=list)
    barrier: threading.Barrier | None = None

    def _gathered(self, tensor):
        self.slots[self.rank] = tensor.detach().clone()
        self.barrier.wait()
        gathered = list(self.slots)
        self.barrier.wait()
        return gathered

    def _collect(self, collective, source, length):
        gathered = self._gathered(source)
        if length > len(source):
            return torch.cat(gathered)
        if length == len(source):
            return torch.cat([each.chunk(self.size)[self.rank] for each in gathered])
        return sum(gathered[1:], gathered[0])[self.rank * length :][:length].contiguous()

    def send_to_last(self, tensor, source):
        gathered = self._gathered(tensor)
        if self.rank == self.size - 1:
            tensor.copy_(gathered[source])


def thread_meshes(job):
    shared = {}

    def mesh_of(rank):
        kinds = count()

        def join(members, size, place):
            own = next((ranks for ranks in members if rank in ranks), rank)
            return ThreadGroup(
                size, place, None, *shared.setdefault((next(kinds), own), ([None] * size, threading.Barrier(size)))
            )

        return Mesh.of_rank(rank, job.num_ranks, job.tp, job.dp, join)

    return [mesh_of(rank) for rank in range(job.num_ranks)]


class MemoryPlan(Plan):
    link: Callable

    def connect(self, hello, deliver):
        return self.link(hello, deliver)


class Network:
    def __init__(self, folder, started, trace=None):
        self.journal = Journal(RunFolder.create(folder), started, write_outputs)
        self.lock, self.router, self._outcome = threading.RLock(), Router(started.roles), Future()
        self._supervisor = WorkerSupervisor(self.journal, self.router, ServerOptions(), trace)
        self._one_at_a_time, self.roles_of_testers = threading.Lock(), {}

    def spawn(self, work, *arguments):
        def run():
            torch.autograd.set_multithreading_enabled(False)  # A GPU has one such thread, and here many ranks.
            try:
                work(*arguments)
            except BaseException as error:
                with suppress(Exception):
                    self._outcome.set_exception(error)

        (thread := threading.Thread(target=run, daemon=True)).start()
        return thread

    def run(self, workload, work):
        """`work(plan)` is a worker's whole life. It yields its last messages, and then the answer to each order."""

        def answer(tester, request, answer=OperatorTester.answer):
            this_rank.role = self.roles_of_testers.get(tester) or this_rank.role
            # A test of an operator sets torch's flags, which these ranks share.
            with nullcontext() if isinstance(request, Capture) else self._one_at_a_time:
                return answer(tester, request)

        with patch.object(OperatorTester, "answer", answer):
            return self._run(workload, work)

    def _run(self, workload, work):
        for role in self.journal.state.kind.roles:
            self.spawn(self._be_a_worker, role, workload, work)
        deadline = time.monotonic() + DEADLINE_SECONDS
        while not self.journal.state.ended:
            assert time.monotonic() < deadline, "the run hangs"
            with suppress(TimeoutError):
                self._outcome.result(0.01)
            with self.lock:
                if failed := self._supervisor.inspect():
                    self._supervisor.barrier.fail(failed)
        with self.lock:
            state = self.journal.state
            for connection in self.router.connections.values() if workload is WorkloadKind.SCRIPT else ():
                if not connection.is_worker:  # Those of a logged rerun still wait.
                    connection.post(pb.Message(decision=pb.Decision()))
            return Run(judge(state).exit_code, summary(state), "", self.journal.folder.path)

    def _be_a_worker(self, role, workload, work):
        inbox = SimpleQueue()
        link = MemoryLink(
            self, pb.Hello(protocol=PROTOCOL, role=role, worker=role, workload=workload, cores=1), inbox.put
        )
        link.start()
        order = inbox.get().assignment
        plan = MemoryPlan(
            job=TypeAdapter(AnyJob).validate_json(order.job),
            role=role,
            paired=order.paired,
            workload=workload,
            worker=role,
            endpoint=Endpoint(""),
            timeouts=Timeouts(0, 0),
            checkpoints=order.checkpoints,
            resume_step=order.resume_step,
            resume_digests=order.resume_digests,
            link=partial(MemoryLink, self),
        )
        life = work(plan)
        for message in next(life):
            link.send(message)
        while True:
            link.send(life.send(inbox.get().decision))


def run_job(folder, *faults, kind=RunKind.PAIR, trace=None, **options):
    """The built-in job, small unless `options` say otherwise."""
    job = Job(**{"seq_len": 16, "batch_size": 2, "device": "cpu", "inject": faults} | BRIEF | options)
    return _train(Network(folder, Started(job=job, kind=kind), trace and open_voting_trace(trace)))


def run_in_memory(started, server, out, *_contexts, worker_flags=()):
    """In place of `run_locally`, for the built-in job."""
    if "attribution_budget" not in started.job.model_fields_set:
        started = started.model_copy(update={"job": started.job.model_copy(update=BRIEF)})
    network = Network(out, started, server.trace and open_voting_trace(server.trace))
    _train(network, record=Path(worker_flags[1]) if "--record" in worker_flags else None)
    return network.journal


def _train(network, record=None):
    def work(plan):
        inputs, outcome = load_inputs(plan.job), pb.Exit()

        def rank(mesh):
            this_rank.role, this_rank.number = plan.role, mesh.all_ranks.rank
            device, _ = open_device({"auto": GPU if NUM_GPUS else "cpu"}.get(plan.job.device, plan.job.device), 0, 1)
            try:
                run_rank(plan.model_copy(update={"record": record}), inputs, mesh, device)
            except MemoryError:
                outcome.failure, outcome.detail = "workload", "ran out of memory"

        for thread in [network.spawn(rank, mesh) for mesh in thread_meshes(plan.job)]:
            thread.join()
        yield [pb.Message(exit=outcome)]

    return network.run(WorkloadKind.BUILT_IN, work)


class _Stop(BaseException):
    pass


def _stop():
    raise _Stop


def run_script(folder, script, *faults, **options):
    """`script(role)` runs on each side. The two share this process's random generators, so it must not draw."""
    network, threads = (
        Network(folder / "run", Started(job=Comparison(**{"inject": faults, "reruns": 1} | BRIEF | options))),
        threading.local(),
    )

    def work(plan):
        def join(sink):
            peer = join_the_pair(sink, plan)
            if not sink.options.joins_a_pair:  # It answers on a thread of its own.
                network.roles_of_testers[peer._session.tester] = plan.role
            return peer

        def launch(options):
            options = CommandRunner((), folder).prepare(options)
            trace = OperatorTrace(options, 0) if options.tracing.targets else None
            threads.source = Source(options, _stop, partial(Sink, join=join if options.connects else None, trace=trace))
            with suppress(_Stop), trace or nullcontext():
                script(plan.role)
                threads.source.close()
            return Outcome.of(options)

        first = launch(paired_launch(plan))
        order = yield [*report_on(first, plan.role, None), pb.Message(exit=pb.Exit())]
        while True:
            order = yield pb.Message(replayed=rerun(first, order, plan.role, launch))

    with hooked(lambda: threads.source):
        return network.run(WorkloadKind.SCRIPT, work)


def run_diff(folder, script, **options):
    """`script(role)` runs on each side, as in `run_script`."""
    started = Started(job=Comparison(mode="diff", **options), kind=RunKind.DIFF)
    network, threads = Network(folder / "run", started), threading.local()

    def work(plan):
        options = CommandRunner((), folder).prepare(paired_launch(plan))
        threads.source = DiffSource(options, _stop, Sink, partial(join_the_pair, plan=plan))
        with suppress(_Stop):
            script(plan.role)
            threads.source.close()
        yield [*report_on(Outcome.of(options), plan.role, None), pb.Message(exit=pb.Exit())]

    with hooked(lambda: threads.source):
        return network.run(WorkloadKind.SCRIPT, work)
