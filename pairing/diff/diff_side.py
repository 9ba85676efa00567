"""What each side of a diff does at a probe, and at the end of a stage.

Both publish every tensor, and the suspect goes on with the reference's. At the end of a stage they swap the operators
that they ran, and one of them judges: the reference, unless only its code cannot be run again.
"""

from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from pairing.attribution.requests import Parcel
from pairing.compare.alignment import Alignment, Pair
from pairing.diff.diff_events import OutOfStep
from pairing.diff.graph import Graph, Node
from pairing.diff.judge import Judge, Shared
from pairing.diff.precision import Declared, Precision, rounded
from pairing.diff.stage_report import StageReport
from pairing.diff.tape import FROM_AUTOGRAD, Label, Tape
from pairing.pair.protocol import pairing_pb2 as pb
from pairing.pair.protocol.wire import add_tallies, announce
from pairing.pair.worker.policies import Policy, Side
from pairing.pair.worker.session import Session
from pairing.probe.digest import Digest, Digests, layout_of
from pairing.probe.dispatch import apart_from_the_script
from pairing.probe.keys import NO_CONTEXT, CallKind, Context, Phase, Probe, ProbeKey, Role
from pairing.probe.parts import overwrite
from pairing.probe.prober import ProbeSink
from pairing.probe.tap import Tensors
from pairing.probe.transfers import Kept, split_in_blocks

LOSS_SCALE = "GradScaler's scale"
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)


class Taped(Protocol):
    """The script, as its side sees it."""

    tape: Tape

    def step_facts(self) -> dict[str, float]: ...
    def declared(self) -> Declared: ...
    def label_of(self, key: ProbeKey) -> tuple[str, Label]: ...


class Outline(Parcel):
    """Of a stage."""

    nodes: list[Node]
    declared: Declared
    is_compiled: bool
    step_facts: dict[str, float]
    """What two steps must have in common to be compared."""

    @property
    def has_unseen_code(self) -> bool:
        return self.is_compiled or any(node.is_unseen for node in self.nodes)


class DiffSide(Side):
    def __init__(self, script: Taped, session: Session, policy: Policy, sink: ProbeSink, digests: Digests) -> None:
        super().__init__(policy, sink, digests)
        self._script, self._tape, self._session, self._role = script, script.tape, session, session.plan.role
        self._publisher, self._subscriber = session.exchange.publisher, session.exchange.subscriber
        self._alignment, self._pairs = Alignment(), list[Pair]()
        self._originals: deque[tuple[Tensor, Label]] = deque()
        self._duplicates: Tensors = {}
        self._shared_weights: set[str] = set()
        self._is_out_of_step = False
        self._described: set[tuple[Phase, str]] = set()
        self._begin_step()

    def _begin_step(self) -> None:
        self._tape.begin_step()
        self._their_graph, self._num_nodes_told = Graph(), 0
        self._is_the_judge: bool | None = None
        self._judge: Judge | None = None
        self._lone_gradients: set[str] = set()
        """The shared weights that one side alone has a gradient for."""
        self._own: dict[int, Tensor] = {}
        self._right_by_digest: dict[int, Tensor] = {}
        """For a recomputation that only the suspect makes. That gives the digests of its first pass again."""

    def add(self, key: ProbeKey, tensor: Tensor, context: Context = NO_CONTEXT, inputs: Digest | None = None) -> Digest:
        site, label = self._script.label_of(key)
        if key.phase in FROM_AUTOGRAD and not tensor.requires_grad:  # A copy would cut a second derivative off.
            self._duplicates[key] = tensor = self._tape.duplicate(tensor)
        self._originals.append((tensor, label))
        return super().add(key._replace(site=site), self._tape.copy(tensor), context)

    def resolve(self, step: int) -> Tensors:
        """All but gradients are overwritten in place."""
        super().resolve(step)
        duplicates, self._duplicates = self._duplicates, {}
        return duplicates

    def _compare(self, probes: list[Probe], tensors: list[Tensor | None]) -> Tensors:
        for probe, tensor in zip(probes, tensors, strict=True):
            self._share(probe, tensor)
        return {}

    def _share(self, probe: Probe, tensor: Tensor | None) -> None:
        assert tensor is not None
        (original, label), self._own[probe.ordinal] = self._originals.popleft(), tensor
        self._publisher.publish(probe, Kept(tensor), is_free=True)
        self._publisher.send_soon()
        pair, right = self._align(self._role, probe), tensor
        if self._role is Role.SUSPECT:
            right = self._to_go_on_with(probe, tensor, pair)
        self._tape.note_probe(probe, label, original, tensor, right)
        if right is not tensor:
            overwrite(original, _converted(right, tensor))

    def _to_go_on_with(self, probe: Probe, own: Tensor, pair: Pair | None) -> Tensor:
        """The reference never waits for the suspect within a stage, so this may wait for as long as it takes."""
        while not (pair and pair.suspect is probe) and (theirs := self._subscriber.next(probe.key.step)):
            pair = self._align(Role.REFERENCE, theirs)
        if pair and pair.suspect is probe and (shared := self._shared(pair)):
            self._right_by_digest[probe.digest] = right = shared.fetch() if pair.differs else own
            return right
        return self._right_by_digest.get(probe.digest, own) if probe.context.call is CallKind.RECOMPUTATION else own

    def _align(self, role: Role, probe: Probe) -> Pair | None:
        if pair := self._alignment.add(role, probe):
            self._pairs.append(pair)
        return pair

    def _shared(self, pair: Pair) -> Shared | None:
        """A signature covers the shape and the type, so the other side's type is the one that fits our shape."""
        if not (pair.reference and pair.suspect):
            return None
        probes = {Role.REFERENCE: pair.reference, Role.SUSPECT: pair.suspect}
        own, theirs = self._own[probes[self._role].ordinal], probes[self._role.peer]
        for dtype in (own.dtype, *(_FLOATS if own.is_floating_point() else _INTEGERS)):
            if layout_of(dtype, own.shape).signature == theirs.signature:
                return Shared(pair, probes, dtype, partial(self._fetch, theirs, own, dtype))
        return None

    def _fetch(self, theirs: Probe, own: Tensor, dtype: torch.dtype) -> Tensor:
        blocks = split_in_blocks(fetched := own.to(dtype, copy=True))
        for number, right, _ in self._subscriber.fetch(theirs, blocks) if own.numel() else ():
            blocks[number].copy_(right)
        return fetched

    def end_stage(self, report: pb.Report) -> None:
        self._publisher.end_stage()
        ours, theirs = self._swap_outlines()
        while probe := self._subscriber.next(report.step):
            self._align(self._role.peer, probe)
        pairs, self._pairs = [*self._pairs, *self._alignment.finish()], []
        shared = [(pair, self._shared(pair)) for pair in pairs]
        self._shared_weights |= {pair.probe.key.site for pair, each in shared if each and _is_of_a_weight(pair)}
        if self._is_the_judge is None:
            is_a_tie = ours.has_unseen_code == theirs.has_unseen_code
            self._is_the_judge = self._role is Role.REFERENCE if is_a_tie else theirs.has_unseen_code
        if self._is_the_judge:
            with apart_from_the_script():
                for message in self._judge_stage(report, shared, ours, theirs):
                    self._session.send(message)
        self._subscriber.end_stage()
        if report.stage == pb.Report.UPDATE:
            self._begin_step()

    def _swap_outlines(self) -> tuple[Outline, Outline]:
        script, nodes = self._script, self._tape.graph.nodes[self._num_nodes_told :]
        is_compiled = self._tape.has_compiled_code
        ours = Outline(nodes=nodes, declared=script.declared(), is_compiled=is_compiled, step_facts=script.step_facts())
        theirs = self._session.exchange.swap(ours)
        assert isinstance(theirs, Outline)
        self._num_nodes_told += len(nodes)
        for node in theirs.nodes:
            self._their_graph.add(node)
        return ours, theirs

    def _judge_stage(
        self, report: pb.Report, pairs: list[tuple[Pair, Shared | None]], ours: Outline, theirs: Outline
    ) -> Iterator[pb.Message]:
        for what, own in ours.step_facts.items():
            if own != (other := theirs.step_facts[what]) and own and other:
                self._is_out_of_step = True
                yield announce(OutOfStep(step=report.step, what=what, values={self._role: own, self._role.peer: other}))
        if self._is_out_of_step:
            return
        graphs = {self._role: self._tape.graph, self._role.peer: self._their_graph}
        if not self._judge:
            only_ours = set() if theirs.is_compiled else self._tape.graph.types - self._their_graph.types
            precision = Precision.between(ours.declared, theirs.declared, only_ours)
            self._judge = Judge(self._role, graphs, self._tape.entries, precision, self._session.progress.tick)
        stage = StageReport(report.step, self._session.rank, self._judge.precision, self._policy.criterion, graphs)
        shared = [each for _, each in pairs if each]
        for judged in self._judge.judge(shared, self._shared_weights, has_scaler=ours.step_facts[LOSS_SCALE] != 1):
            stage.add(judged)
        for pair in (pair for pair, each in pairs if not each):
            key = pair.probe.key
            if pair.only_on and key.phase is Phase.REDUCED and key.site in self._shared_weights:
                self._lone_gradients.add(key.site)
            if pair.only_on and key.phase is Phase.UPDATE and key.site in self._lone_gradients:
                stage.add_finding(pair, f"only the {pair.only_on}'s optimizer updates it")
            else:
                stage.add_unshared(pair)
        add_tallies(report, stage.tallies)
        for mismatch in stage.mismatches(but=self._described):
            self._described.add((mismatch.phase, mismatch.site))
            yield announce(mismatch)
        yield announce(stage.measured())


def _is_of_a_weight(pair: Pair) -> bool:
    return pair.probe.key.phase is Phase.INIT


def _converted(values: Tensor, like: Tensor) -> Tensor:
    """What is finite stays so, as the lowest number does that stands for a mask."""
    if not values.is_floating_point() or values.dtype is like.dtype:
        return values.to(like.dtype)
    return rounded(values.double(), like.dtype).to(like.dtype)
