"""What a run asks of its workload, the built-in job or a script, without knowing which it has."""

from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, ClassVar

from pairing.compare.mismatch import Divergence, Mismatch
from pairing.config.comparison import Comparison, Mode
from pairing.errors import UsageError
from pairing.hardware.inventory import Capacity, Device
from pairing.probe.faults import parse_fault
from pairing.probe.keys import Role
from pairing.record import Event
from pairing.store.handshake import Joined
from pairing.store.kinds import RunKind

if TYPE_CHECKING:
    from pairing.store.state import RunState


class Workload:
    """This one stands for a workload that is not known yet."""

    replays_in_place: ClassVar[bool] = True
    """Its ranks can compute a step again, and resume. Otherwise it is launched again once it has ended."""
    is_deterministic: ClassVar[bool] = True
    """By construction. Otherwise its own software can explain what is seen only once."""
    is_private: ClassVar[bool] = False
    """Its traces and errors may hold a user's secrets."""
    can_end_by_itself: ClassVar[bool] = False
    joins_rank_by_rank: ClassVar[bool] = False
    """A pipeline's later stage has its first probe only once the earlier one has run."""

    def __init__(self, state: "RunState") -> None:
        self._state = state

    @classmethod
    def accept(cls, asked: Comparison, kind: RunKind) -> Comparison:
        """The options to run with. It refuses all that can be known to be wrong with no file and no host."""
        is_sweep = kind is RunKind.SWEEP
        if asked.mode is Mode.DIFF and kind is not RunKind.DIFF:
            raise UsageError("--mode diff is for `pairing coordinator`; on one machine, run `pairing diff`")
        if kind is RunKind.DIFF and asked.inject:
            raise UsageError("--inject is for a test of hardware; to try a diff, change one of its two commands")
        if asked.device == "xla" and (asked.has_rounds or is_sweep):
            raise UsageError("rounds do not run on --device xla, which would compile each anew; pair without --rounds")
        for spec, fault in zip(asked.inject, map(parse_fault, asked.inject), strict=True):
            if is_sweep and (fault.role or not fault.node):
                fix = "give node=, as a host, or a core's or GPU's number"
                raise UsageError(f"--inject {spec}: a sweep has no roles; {fix}")
            if fault.node and not is_sweep:
                raise UsageError(f"--inject {spec}: node= is for a sweep; drop it, or give role=")
            if fault.role is Role.SUSPECT and kind is not RunKind.PAIR:
                raise UsageError(f"--inject {spec}: this run has no suspect; drop role=")
        return asked

    @classmethod
    def fit(cls, asked: Comparison, kind: RunKind, hosts: Sequence[Capacity], sharing: int = 1) -> Comparison:
        """The options for workers that have joined. `sharing` is how many sides may be on each GPU."""
        return cls.accept(asked, kind)

    @property
    def name(self) -> str:
        return "the workers' job"

    @property
    def num_ranks(self) -> int:
        return 1

    @property
    def planned_steps(self) -> int | None:
        return self._state.job.step_limit

    def shortfall(self) -> str | None:
        """How far it fell short of `--steps` and `--duration`."""
        return None

    def rounds_covered(self) -> str | None:
        return None

    def final_digests(self, of_ranks: list[int]) -> list[int]:
        """Those that make up a side's."""
        return of_ranks

    def saves_checkpoint_at(self, step: int) -> bool:
        return False

    def wants_replay(self, step: int) -> bool:
        """Of a step that has just differed, before its update."""
        return False

    def to_inspect(self, step: int, first: Divergence) -> Sequence[Mismatch] | None:
        """Whether to ask the ranks about their state after a mismatch, and about which probes."""
        return None

    def inspected(self, step: int, role: Role, replies: Iterable[str]) -> Event | None:
        """What a side's ranks answered."""
        return None

    def can_compute_again(self, mismatch: Mismatch, step: int | None) -> bool:
        """With its operators logged. `step` is one whose weights the ranks still have."""
        return False

    def sources_of(self, role: Role, mismatch: Mismatch, ranks: Collection[int]) -> set[int]:
        """The ranks whose error could first show at this probe, on just these ranks."""
        return set(range(self._state.num_ranks))

    def device_in_question(self, joined: Joined) -> Device:
        """The one that computed that rank's first differing tensor."""
        return joined.device

    def unequal_causes(self, divergence: Divergence) -> Iterable[str]:
        """What else is known to differ, of all that fed the tensor. In words, and apart from the environment."""
        return ()

    def doubt_about_operators(self, divergence: Divergence) -> str | None:
        """Why the two first attempts may not have run the same ones."""
        return None
