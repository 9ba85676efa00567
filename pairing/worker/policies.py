"""What each side does at a probe, in each mode."""

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import asdict
from enum import Enum, auto

from torch import Tensor

from pairing.compare.streams import StepEnd, StreamWriter
from pairing.compare.tallies import Total
from pairing.config.options import Mode
from pairing.probe.difference import TensorDiff
from pairing.probe.keys import Phase, Probe, ProbeKey, checksum_of, kind_of, layer_of
from pairing.probe.prober import Prober
from pairing.probe.tap import Tap, Tensors
from pairing.probe.tensors import in_place_of, is_lazy, keep, replaceable
from pairing.protocol import pairing_pb2 as pb
from pairing.worker.exchange import DamagedTensor, Published, Publisher, Subscriber

# Past this many, a rank describes only the first mismatch of each stage. All are still counted.
MAX_DESCRIBED = 200
_STATE = (Phase.INIT, Phase.REDUCED, Phase.UPDATE)


class Treatment(Enum):
    NOTE = auto()
    """Compare the digests later, without waiting."""
    MEASURE = auto()
    """Wait for the reference's digest. If it differs, fetch its tensor and measure the distance."""
    OVERWRITE = auto()
    """The same, and then go on with the reference's tensor."""


def treatment(mode: Mode, key: ProbeKey, decision: pb.Decision) -> Treatment:
    match mode:
        case Mode.LOCKSTEP:
            return Treatment.OVERWRITE
        case Mode.PARAM_SYNC if key.phase in _STATE:
            return Treatment.OVERWRITE
        case Mode.DRIFT if decision.measure_drift and key.phase is Phase.UPDATE and key.occurrence == 0:
            return Treatment.MEASURE
    return Treatment.NOTE


class Policy(Tap):
    """A tap that takes probes, settles them against the other side's, and reports at the end of each stage.

    Lock-step settles each probe as it is taken. The other modes leave that to the driver. So where the graph is
    cut on XLA depends on the mode alone, and not on the side or on any mismatch.
    """

    def __init__(self, mode: Mode, *, tensors_change: bool = False) -> None:
        """`tensors_change` is for a workload that may write to a tensor before the step's decision."""
        self.decision = pb.Decision()
        self.probes: list[Probe] = []
        """This side's own settled probes of the step so far, from before any overwrite."""
        self.state_digests: dict[tuple[str, int], int] = {}
        """By site and occurrence: the digest of what the latest update, or its overwrite, left there."""
        self._mode, self._tensors_change = mode, tensors_change
        self._prober = Prober()
        self._unresolved: deque[Probe] = deque()
        self._held: dict[ProbeKey, tuple[Tensor, Treatment]] = {}
        self._stage_start = 0

    def __call__(self, key: ProbeKey, tensor: Tensor) -> Tensor:
        return self.together({key: tensor})[key]

    def together(self, tensors: Tensors) -> Tensors:
        first = next(iter(tensors))
        if first.phase is not Phase.UPDATE:  # The optimizer's state is overwritten in place.
            tensors = {key: replaceable(tensor) for key, tensor in tensors.items()}
        for key, tensor in tensors.items():
            self._prober.take(key, tensor)
            if (how := treatment(self._mode, key, self.decision)) is not Treatment.NOTE:
                self._held[key] = tensor, how
        if self._mode is Mode.LOCKSTEP or self._tensors_change or first.phase is Phase.INIT:
            return tensors | self.resolve(first.step)
        if first.phase is Phase.UPDATE:
            self._prober.launch()
        return tensors

    def wait(self, figures: Tensor) -> list[float]:
        """Waits for the device once, for these and for every probe that has been taken."""
        return self._prober.wait(figures)[0].tolist()

    def resolve(self, step: int) -> Tensors:
        self._unresolved += self._prober.read()
        overwrites = {}
        while self._unresolved and self._unresolved[0].key.step == step:
            self.probes.append(probe := self._unresolved.popleft()._replace(ordinal=len(self.probes)))
            if probe.key.phase is Phase.UPDATE:
                self.state_digests[probe.key.site, probe.key.occurrence] = probe.digest
            if probe.key not in self._held:
                self._note(probe)
            elif (right := self._treat(probe, *self._held.pop(probe.key))) is not None:
                overwrites[probe.key] = right
        return overwrites

    def discard(self, step: int) -> None:
        self._unresolved.clear()
        self._held.clear()

    def end_stage(self, report: pb.Report) -> None:
        report.rollup = checksum_of(self.probes[self._stage_start :])
        if report.stage == pb.Report.UPDATE:
            self.probes = []
        self._stage_start = len(self.probes)

    def _note(self, probe: Probe) -> None:
        pass

    def _treat(self, probe: Probe, tensor: Tensor, how: Treatment) -> Tensor | None:
        """Returns the tensor to go on with, if it is another."""
        self._note(probe)
        return None


class Unwatched(Policy):
    """For an unpaired run, on a device whose bits do not depend on what is read from it."""

    def together(self, tensors: Tensors) -> Tensors:
        return tensors


class Recording(Policy):
    """For `record` and `verify`: the probes go to a file."""

    def __init__(self, mode: Mode, writer: StreamWriter) -> None:
        super().__init__(mode)
        self.writer, self._loss = writer, 0.0

    def end_stage(self, report: pb.Report) -> None:
        if report.stage == pb.Report.UPDATE:
            self.writer.end_step(StepEnd(report.step, True, self._loss if report.step else None))
        self._loss = report.loss
        super().end_stage(report)

    def _note(self, probe: Probe) -> None:
        self.writer.add(probe)


class Reference(Policy):
    def __init__(self, mode: Mode, publisher: Publisher, *, tensors_change: bool) -> None:
        super().__init__(mode, tensors_change=tensors_change)
        self._publisher = publisher

    def end_stage(self, report: pb.Report) -> None:
        self._publisher.end_stage()
        super().end_stage(report)

    def _note(self, probe: Probe) -> None:
        self._publisher.publish(probe.place, probe.digest, None)

    def _treat(self, probe: Probe, tensor: Tensor, how: Treatment) -> None:
        # The trainer holds these itself until the suspect has passed them, so keeping them costs no memory.
        is_free = probe.key.phase in (Phase.REDUCED, Phase.UPDATE) and not self._tensors_change
        if is_lazy(tensor):
            # Only the main thread can serve it, so that must reach its next decision without the suspect's help.
            is_free &= self._mode is not Mode.LOCKSTEP and not self.decision.last
        kept = tensor if is_free else keep(tensor, copy=self._tensors_change)
        self._publisher.publish(probe.place, probe.digest, kept, is_free=is_free)


class Suspect(Policy):
    def __init__(
        self, mode: Mode, subscriber: Subscriber, send: Callable[[pb.Message], None], *, tensors_change: bool
    ) -> None:
        super().__init__(mode, tensors_change=tensors_change)
        self._subscriber, self._send = subscriber, send
        self._parted = False
        self._num_described = 0
        self._begin_stage()

    def _note(self, probe: Probe) -> None:
        self._noted.append(probe)

    def _treat(self, probe: Probe, tensor: Tensor, how: Treatment) -> Tensor | None:
        self._compare_noted()
        overwrite = None
        if (theirs := self._differing(probe)) and (right := self._fetch(probe, theirs, tensor)) is not None:
            self._measure(probe, theirs, comparison := TensorDiff(right, tensor), how)
            if how is Treatment.OVERWRITE and comparison.elements:
                overwrite = in_place_of(tensor, right)
                if probe.key.phase is Phase.UPDATE:
                    self.state_digests[probe.key.site, probe.key.occurrence] = theirs.digest
        self._subscriber.passed(tensor.nbytes)
        return overwrite

    def _fetch(self, probe: Probe, theirs: Published, tensor: Tensor) -> Tensor | None:
        """The mismatch is on record before the fetch, which may fail or never end."""
        if not self._mismatched and not self.decision.quiet:
            self._send(pb.Message(detected=self._mismatch(probe, theirs)))
        try:
            return self._subscriber.fetch(theirs, like=tensor)
        except DamagedTensor as damaged:
            # If it is this side's very tensor, only the reference's digest was wrong, and nothing needs overwriting.
            self._count(probe, theirs, fetch_failed=damaged.digest != probe.digest)
            return None

    def end_stage(self, report: pb.Report) -> None:
        self._compare_noted()
        if not self._parted and self._subscriber.next():  # The reference has more probes.
            phase = Phase.UPDATE if report.stage == pb.Report.UPDATE else Phase.FORWARD
            self._part(Probe(ProbeKey(report.step, 0, phase, "(end of the step)", 0, 0), len(self.probes), 0, 0, 0))
        self._subscriber.end_stage()
        for tallies, totals in ((report.compared, self._compared), (report.mismatched, self._mismatched)):
            for (phase, kind, layer), total in totals.items():
                tallies.append(pb.Tally(phase=phase, kind=kind, layer=layer, **vars(total)))
        # With sharpness-aware minimisation, only the second pass's gradient is applied.
        passes = (probe.key.occurrence for probe in self.probes if probe.key.phase is Phase.REDUCED)
        last_pass = None if self._tensors_change else max(passes, default=0)
        report.noise_square = sum(square for each, square in self._noise_squares.items() if last_pass in (None, each))
        report.drift_squares.update(self._drift_squares)
        super().end_stage(report)
        self._begin_stage()

    def _begin_stage(self) -> None:
        self._noted: list[Probe] = []
        self._compared: dict[tuple[Phase, str, int | None], Total] = defaultdict(Total)
        self._mismatched: dict[tuple[Phase, str, int | None], Total] = defaultdict(Total)
        self._noise_squares: dict[int, float] = defaultdict(float)
        self._drift_squares: dict[str, float] = defaultdict(float)

    def _compare_noted(self) -> None:
        for probe in self._noted:
            if theirs := self._differing(probe):
                self._count(probe, theirs)
        self._noted.clear()

    def _differing(self, probe: Probe) -> Published | None:
        """The reference's probe at the same place, if its bits differ."""
        if self._parted:
            return None
        self._compared[probe.key.phase, kind_of(probe.key.site), None].add(1, probe.elements)
        theirs = self._subscriber.next()
        if theirs is None or theirs.place != probe.place:
            self._part(probe)
            return None
        return theirs if theirs.digest != probe.digest else None

    def _part(self, probe: Probe) -> None:
        self._parted = True
        self._subscriber.give_up()
        self._count(probe, Published(0, 0, 0))

    def _measure(self, probe: Probe, theirs: Published, comparison: TensorDiff, how: Treatment) -> None:
        if how is Treatment.MEASURE:
            layer = layer_of(probe.key.site)
            name = probe.key.site.partition(".")[0] if layer is None else f"layers.{layer}"
            self._drift_squares[name] += comparison.squared_error()
        elif self._mode is Mode.PARAM_SYNC and probe.key.phase is Phase.REDUCED:
            self._noise_squares[probe.key.occurrence] += comparison.squared_error()
        self._count(probe, theirs, comparison if how is Treatment.OVERWRITE else None)

    def _count(
        self, probe: Probe, theirs: Published, comparison: TensorDiff | None = None, *, fetch_failed: bool = False
    ) -> None:
        key, is_first = probe.key, not self._mismatched
        # Only lock-step isolates errors. Elsewhere all that follows the first is its spread.
        is_isolated = self._mode is Mode.LOCKSTEP
        total = self._mismatched[key.phase, kind_of(key.site), layer_of(key.site) if is_isolated else None]
        if comparison:
            total.add(1, comparison.elements, comparison.severity())
        else:
            total.add(1, 0)
        is_described = is_first or (is_isolated and self._num_described < MAX_DESCRIBED)
        if self._parted or fetch_failed or (is_described and not self.decision.quiet):
            self._num_described += 1
            mismatch = self._mismatch(probe, theirs, comparison)
            mismatch.fetch_failed = fetch_failed
            self._send(pb.Message(mismatch=mismatch))

    def _mismatch(self, probe: Probe, theirs: Published, comparison: TensorDiff | None = None) -> pb.Mismatch:
        return pb.Mismatch(
            **{name: value for name, value in probe.key._asdict().items() if name != "rank"},
            ordinal=probe.ordinal,
            reference_digest=theirs.digest,
            suspect_digest=probe.digest,
            parted=self._parted,
            difference=comparison.describe() if comparison else None,
            sample=asdict(comparison.sample()) if comparison else None,
        )
