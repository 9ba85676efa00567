"""A user's script as a run's workload: its options, and what is known to have fed a tensor that differs."""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from typing import Literal

from pairing.attribution.attributions import attributions_of
from pairing.compare.generator_states import describe_difference
from pairing.compare.mismatch import Divergence, Mismatch
from pairing.compare.streams import INNER_INPUTS
from pairing.config.comparison import Comparison
from pairing.config.options import flag_of
from pairing.errors import UsageError
from pairing.hardware.inventory import Device
from pairing.probe.faults import parse_fault
from pairing.probe.keys import Phase, Role
from pairing.record import Fact
from pairing.store.handshake import Joined, differing_where_known
from pairing.store.kinds import RunKind
from pairing.store.workloads import Workload
from pairing.text import count

# The ranks' own clocks and the coordinator's can disagree by this much on how long a run took.
_CLOCK_SLACK_SECONDS = 0.5


class Provenance(Fact):
    """What fed the first differing tensor of a script, on one rank. Only names that both sides have are compared."""

    event: Literal["provenance"] = "provenance"
    role: Role
    rank: int
    generators: dict[str, str] = {}
    """As `compare/generator_states.py` describes."""
    operands: dict[str, str] = {}
    has_unseen_operands: bool = False
    """It comes from the loss's code, whose labels no probe has seen."""
    follows_collective: bool = False
    device: Device | None = None
    """The one that holds it."""
    operators: str = ""
    """A digest of the operators and arguments that computed it, and all that its rank sent before. Empty if unseen."""


class Script(Workload):
    replays_in_place = is_deterministic = False
    is_private = can_end_by_itself = joins_rank_by_rank = True

    @classmethod
    def accept(cls, asked: Comparison, kind: RunKind) -> Comparison:
        """An option that a script would ignore in silence is refused. Only workers check its device."""
        ignored = {RunKind.SWEEP: set(), RunKind.PAIR: {"rounds"}}.get(kind, {"rounds", "device"})
        applies = Comparison.model_fields.keys() - ignored
        if unused := sorted(asked.model_dump(exclude_defaults=True, exclude=applies)):
            raise UsageError(f"{flag_of(unused[0])} is for the built-in job; a command sets its own")
        if asked.steps and asked.step_limit != asked.steps:
            raise UsageError(
                f"--steps {asked.steps} cannot be reached within --max-steps {asked.max_steps}; give one of them"
            )
        for spec in super().accept(asked, kind).inject:
            if parse_fault(spec).op:
                raise UsageError(f"--inject {spec}: op= is for the built-in job; name a site of the script")
        return Comparison.model_construct(**{name: getattr(asked, name) for name in asked.model_fields_set & applies})

    @property
    def name(self) -> str:
        ranks = (joined for side in self._state.handshake.ranks.values() for joined in side.values())
        return next((each.environment["command"] for each in ranks if "command" in each.environment), "a script")

    def shortfall(self) -> str | None:
        state, job, seconds = self._state, self._state.job, self._state.training.seconds
        steps = (state.findings.steps_compared if state.compares else state.training.steps) or state.training.num_passes
        if job.step_limit and steps >= job.step_limit:
            return None
        if job.duration_seconds and seconds >= job.duration_seconds - _CLOCK_SLACK_SECONDS:
            return None
        parts = [f"{steps:,} of the {job.steps:,} steps"] if job.steps else []
        parts += [f"{seconds:,.1f} s ({count(steps, 'step')}) of the {job.duration}"] if job.duration else []
        return f"it ended after {' and '.join(parts)} asked for" if parts else None

    def to_inspect(self, step: int, first: Divergence) -> Sequence[Mismatch] | None:
        """Only the first, and while the ranks still remember what fed it."""
        is_fresh = not self._provenance and not first.mismatch.only_on and first.mismatch.step >= step - 1
        return first.firsts if is_fresh else None

    def can_compute_again(self, mismatch: Mismatch, step: int | None) -> bool:
        return mismatch.phase is not Phase.INIT

    def sources_of(self, role: Role, mismatch: Mismatch, ranks: Collection[int]) -> set[int]:
        found = self._provenance.get((role, min(ranks)))
        is_local = mismatch.phase is not Phase.REDUCED and not (found and found.follows_collective)
        return set(ranks) if is_local and len(ranks) == 1 else set(range(self._state.num_ranks))

    def device_in_question(self, joined: Joined) -> Device:
        found = self._provenance.get((joined.role, joined.rank))
        return found.device if found and found.device else joined.device

    def unequal_causes(self, divergence: Divergence) -> Iterator[str]:
        if divergence.mismatch.phase is Phase.INIT:
            yield "the script starts from other weights"
        for ours, theirs in filter(None, self._of_ranks_that_fed(divergence)):
            for name, states in differing_where_known(ours.generators, theirs.generators).items():
                yield f"the state of {name} differs ({describe_difference(*states, *Role)})"
            operands = differing_where_known(ours.operands, theirs.operands)
            if divergence.mismatch.desynchronized:  # Those are how a wrong value inside a module shows as a shape.
                operands.pop(INNER_INPUTS, None)
            if operands:
                yield f"they also differ in {', '.join(operands)}"
            if ours.has_unseen_operands or theirs.has_unseen_operands:
                yield "labels and other data first show there, and were not compared"

    def doubt_about_operators(self, divergence: Divergence) -> str | None:
        """Unseen is not equal: a script may branch on the clock or a private generator, and do so only once."""
        if self._state.started.trusts_replay_alone:
            return None
        known = [{each.operators for each in sides} if sides else {""} for sides in self._of_ranks_that_fed(divergence)]
        if any(all(digests) and len(digests) > 1 for digests in known):
            return "the two first launches computed it with other operators or arguments"
        if all(map(all, known)) and not any(each.has_unseen_kernel for each in attributions_of(self._state).all):
            return None
        return "the two first launches are not known to have run the same operators"

    @cached_property
    def _provenance(self) -> dict[tuple[Role, int], Provenance]:
        return {(each.role, each.rank): each for each in self._state.all(Provenance)}

    def _of_ranks_that_fed(self, divergence: Divergence) -> Iterator[tuple[Provenance, Provenance] | None]:
        """A collective can carry in what another rank's software did, and then that rank's causes count too."""
        own = [self._provenance.get((Role.SUSPECT, rank)) for rank in divergence.ranks]
        is_local = not divergence.mismatch.is_received and all(each and not each.follows_collective for each in own)
        for rank in divergence.ranks if is_local else range(self._state.num_ranks):
            ours, theirs = (self._provenance.get((role, rank)) for role in Role)
            yield (ours, theirs) if ours and theirs else None
