"""What each side of a pair does at a probe, in each mode."""

import sys
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import torch
from safetensors.torch import save
from torch import Tensor

from pairing.compare.alignment import Alignment, Pair
from pairing.compare.criterion import CRITERIA, EXACT, Criterion
from pairing.compare.tallies import Tallies
from pairing.config.comparison import Comparison, Mode
from pairing.pair.protocol import pairing_pb2 as pb
from pairing.pair.protocol.wire import add_tallies, announce
from pairing.pair.worker.link import Deliver
from pairing.pair.worker.publisher import Publisher
from pairing.pair.worker.subscriber import DamagedTensor, Subscriber
from pairing.probe.difference import TensorDiff
from pairing.probe.digest import Digests
from pairing.probe.keys import IN_A_ROW, CallKind, Phase, Probe, ProbeKey, Role, layer_of
from pairing.probe.prober import Prober, ProbeSink
from pairing.probe.tap import Tensors
from pairing.probe.tensors import in_place_of, is_lazy
from pairing.probe.transfers import Kept, split_in_blocks
from pairing.store.events import Detected

# Past this many, a rank describes only the first mismatch of each stage. All are still counted.
MAX_DESCRIBED = 200
# For a probe that the reference seems to have passed over. Its ranks may be waiting, in a collective, for ours.
_SEARCH_SECONDS = 1.0
_EVERY_PHASE, _UPDATE = frozenset(Phase), Phase.UPDATE


@dataclass(frozen=True)
class Policy:
    overwritten: Collection[Phase] = ()
    """A wrong tensor of these phases is fetched, measured and replaced. Of the others, only digests are compared."""
    immediate: Collection[Phase] = (Phase.INIT,)
    """These are compared at the probe, and the others when the driver says."""
    retained: Collection[Phase] = (Phase.REDUCED, Phase.UPDATE)
    """The trainer holds these until the suspect has passed them, so keeping them takes no room in the window."""
    copied: Collection[Phase] = ()
    """The workload may write to these before they are fetched."""
    applied_pass: int = 0
    """The gradient whose noise counts. With sharpness-aware minimisation, only the second is applied."""
    criterion: Criterion = EXACT


def policy_for(job: Comparison, applied_pass: int = 0) -> Policy:
    in_lock_step = Policy(overwritten=_EVERY_PHASE, immediate=_EVERY_PHASE)
    policy = {
        Mode.LOCKSTEP: in_lock_step,
        Mode.DIFF: in_lock_step,
        Mode.PARAM_SYNC: Policy(overwritten=IN_A_ROW, applied_pass=applied_pass),
        Mode.DRIFT: Policy(),
    }[job.mode]
    return replace(policy, criterion=CRITERIA[job.mode])


def policy_for_a_script(job: Comparison) -> Policy:
    """It writes to its tensors when it likes."""
    policy = policy_for(job)
    return replace(policy, immediate={*policy.immediate, *IN_A_ROW}, retained=(), copied=_EVERY_PHASE)


class Side(Prober):
    """What the reference and the suspect have in common."""

    def __init__(self, policy: Policy, sink: ProbeSink, digests: Digests) -> None:
        super().__init__(sink, policy.immediate, digests)
        self.decision, self.kept_phases = pb.Decision(), policy.overwritten
        self.state_digests: dict[tuple[str, int], int] = {}
        """By site and occurrence: the digest of what the latest update, or its overwrite, left there."""
        self._policy = policy

    def follow(self, decision: pb.Decision) -> None:
        self.decision = decision
        self.kept_phases = {*self._policy.overwritten, *([Phase.UPDATE] if decision.measure_drift else ())}

    def end_stage(self, report: pb.Report) -> None:
        raise NotImplementedError

    def _wanted(self, probes: list[Probe], tensors: list[Tensor | None]) -> Iterator[tuple[Probe, Tensor | None]]:
        """The distance between the sides is that of their weights, and not of the optimizer's state."""
        if self.decision.measure_drift:
            tensors = [None if probe.key.occurrence else each for probe, each in zip(probes, tensors, strict=True)]
        return zip(probes, tensors, strict=True)

    def _note_state(self, probes: list[Probe]) -> None:
        if probes[-1].key.phase is Phase.UPDATE:
            self.state_digests.update({each.key[3:5]: each.digest for each in probes if each.key.phase is _UPDATE})


class Reference(Side):
    """Publishes each digest, keeps the tensor in case it is asked for, and goes on."""

    def __init__(self, policy: Policy, sink: ProbeSink, digests: Digests, publisher: Publisher) -> None:
        super().__init__(policy, sink, digests)
        self._publisher = publisher

    def end_stage(self, report: pb.Report) -> None:
        self._publisher.end_stage()

    def _compare(self, probes: list[Probe], tensors: list[Tensor | None]) -> Tensors:
        self._note_state(probes)
        publish, policy = self._publisher.publish, self._policy
        for probe, tensor in self._wanted(probes, tensors):
            if tensor is None:
                publish(probe, None)
                continue
            is_free, copy = (phase := probe.key.phase) in policy.retained, phase in policy.copied
            if is_lazy(tensor):
                # Only the main thread can serve it, so that must reach its next decision without the suspect's help.
                is_free &= phase not in policy.immediate and not self.decision.last
                copy = not is_free
            publish(probe, Kept(tensor, copy), is_free)
        self._publisher.send_soon()
        return {}


class Suspect(Side):
    """Compares each digest with the reference's. If they differ, it fetches the right tensor and goes on with that."""

    def __init__(
        self, policy: Policy, sink: ProbeSink, digests: Digests, subscriber: Subscriber, send: Deliver
    ) -> None:
        super().__init__(policy, sink, digests)
        self._subscriber, self._send = subscriber, send
        # Only if everything is overwritten is each mismatch an error of its own, and not the spread of the first.
        self._isolates_errors = len(policy.overwritten) == len(Phase)
        self._alignment, self._num_described = Alignment(), 0
        self._put_off: list[tuple[Probe, Tensor | None]] = []
        self._begin_stage()

    def _compare(self, probes: list[Probe], tensors: list[Tensor | None]) -> Tensors:
        """Nothing waits for a probe that cannot be overwritten, so those are put off until one comes that can."""
        self._note_state(probes)
        self._put_off += self._wanted(probes, tensors)
        return self._compare_those_put_off() if any(each is not None for each in reversed(tensors)) else {}

    def _compare_those_put_off(self) -> Tensors:
        """While the two sides are level, an equal probe needs no alignment. In a healthy pair that is every one."""
        put_off, self._put_off, overwrites = self._put_off, [], {}
        take_if_equal, is_level = self._subscriber.take_if_equal, self._alignment.is_level
        equal: list[Probe] = []
        for probe, tensor in put_off:
            if is_level and take_if_equal(probe):
                equal.append(probe)
                continue
            self._pass_over(equal)
            if (right := self._align(probe, tensor)) is not None:
                overwrites[probe.key] = right
            equal, is_level = [], self._alignment.is_level
        self._pass_over(equal)
        return overwrites

    def _pass_over(self, equal: list[Probe]) -> None:
        if equal:
            self._alignment.pass_over(equal)
            self._tallies.count_equal(equal)

    def _align(self, probe: Probe, tensor: Tensor | None) -> Tensor | None:
        pair = self._alignment.add(Role.SUSPECT, probe)
        if tensor is not None:
            pair = pair or self._wait_for_partner(probe)
            theirs = pair.reference if pair and pair.differs and not pair.is_desynchronized else None
            if pair and theirs and self._subscriber.can_fetch(theirs):
                return self._fetch_and_measure(pair, theirs, tensor)
        if pair:
            self._count(pair)
        return None

    def _fetch_and_measure(self, pair: Pair, theirs: Probe, tensor: Tensor) -> Tensor | None:
        # On record before the fetch, which may never end.
        if not (self._tallies.first or self.decision.quiet) and self._policy.criterion.counts(pair):
            self._send(announce(Detected(mismatch=pair.mismatch())))
        is_overwritten = theirs.key.phase in self._policy.overwritten
        diff = TensorDiff(tensor, is_described=is_overwritten and self._is_described(pair))
        try:
            right = self._fetch(theirs, tensor, diff, is_overwritten)
        except DamagedTensor as damaged:
            print(f"{theirs.key}: {damaged}", file=sys.stderr)
            # If it is this side's very tensor, only the reference's digest was wrong, and nothing needs overwriting.
            self._count(pair, fetch_failed=damaged.digest != pair.probe.digest)
            return None
        self._add_to_norms(theirs.key, diff)
        self._count(pair, diff if is_overwritten else None)
        if is_overwritten:
            self._note_state([theirs])
        return right if is_overwritten and diff.elements else None

    def _fetch(self, theirs: Probe, tensor: Tensor, diff: TensorDiff, is_overwritten: bool) -> Tensor:
        """Gradients and state are mended in place, as there may be no room for a second copy. Others may be shared."""
        dense = tensor.cpu().contiguous() if is_lazy(tensor) else tensor.contiguous()
        if dense is tensor and is_overwritten and theirs.key.phase not in (Phase.REDUCED, Phase.UPDATE):
            dense = tensor.clone()
        blocks = split_in_blocks(dense.data)
        with torch.inference_mode(dense.is_inference()):
            for number, right, wrong in self._subscriber.fetch(theirs, blocks):
                diff.add(number * len(blocks[0]), right, wrong)
                if is_overwritten:
                    blocks[number].copy_(right)
        return dense if dense.stride() == tensor.stride() and not is_lazy(tensor) else in_place_of(tensor, dense)

    def end_stage(self, report: pb.Report) -> None:
        self._compare_those_put_off()
        while theirs := self._subscriber.next(report.step):
            if pair := self._alignment.add(Role.REFERENCE, theirs):
                self._count(pair)
        for pair in sorted(self._alignment.finish(), key=lambda pair: pair.ordinal):
            self._count(pair)
        self._subscriber.end_stage()
        add_tallies(report, self._tallies)
        report.noise_square, report.non_finite = self._noise_square, self._non_finite
        report.drift_squares.update(self._drift_squares)
        self._begin_stage()

    def _begin_stage(self) -> None:
        self._tallies = Tallies(self._subscriber.rank, self._policy.criterion, by_layer=self._isolates_errors)
        self._noise_square, self._non_finite = 0.0, 0
        self._drift_squares: dict[str, float] = defaultdict(float)

    def _wait_for_partner(self, probe: Probe) -> Pair | None:
        """If the reference has gone on to other probes, this one may never come. If it does, digests are compared."""
        search = _SEARCH_SECONDS if probe.context.call is CallKind.TRAINING else 0
        passed_over = self._alignment.num_required
        while theirs := self._subscriber.next(probe.key.step, search if passed_over[Role.REFERENCE] else None):
            if (pair := self._alignment.add(Role.REFERENCE, theirs)) and pair.suspect is probe:
                return pair
            if pair:
                self._count(pair)
        return None

    def _add_to_norms(self, key: ProbeKey, diff: TensorDiff) -> None:
        if key.phase not in self._policy.overwritten:
            layer = layer_of(key.site)
            name = key.site.partition(".")[0] if layer is None else f"layers.{layer}"
            self._drift_squares[name] += diff.squared_error
        elif key.phase is Phase.REDUCED and key.occurrence >= self._policy.applied_pass:
            self._noise_square += diff.squared_error

    def _is_described(self, pair: Pair) -> bool:
        has_room = self._isolates_errors and self._num_described < MAX_DESCRIBED
        return pair.differs and not self.decision.quiet and (has_room or self._tallies.is_earliest(pair))

    def _count(self, pair: Pair, diff: TensorDiff | None = None, *, fetch_failed: bool = False) -> None:
        if pair.reference:
            self._subscriber.release(pair.reference.ordinal)
        elements, severity = (diff.elements, diff.severity()) if diff else (0, None)
        self._non_finite += diff.non_finite if diff else 0
        is_described = self._is_described(pair) and self._policy.criterion.counts(pair)
        self._tallies.count(pair, elements, severity)
        if fetch_failed or is_described:
            self._num_described += 1
            message = announce(pair.mismatch(difference=diff and diff.describe(), fetch_failed=fetch_failed))
            self._send(pb.Message(event=message.event, sample=save(diff.sample()) if diff else None))
