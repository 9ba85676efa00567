"""Names the cause of a divergence from the state that both runs recorded, with no rerun."""

from collections.abc import Iterator
from functools import cache
from typing import Any

from pairing.check import causes, lookup
from pairing.check.causes import observed
from pairing.compare.generator_states import describe_difference, have_other_seeds
from pairing.compare.mismatch import Mismatch
from pairing.compare.placement import Placement
from pairing.compare.recorded_state import Item, Moment, State, entries
from pairing.compare.streams import COPY, Stream, StreamId
from pairing.probe.keys import Phase, Role
from pairing.store.diagnoses import Cause
from pairing.store.from_streams import StreamMismatch, StreamPair
from pairing.store.kinds import RunKind
from pairing.text import count

_MOST_LISTED = 3


class Explanation:
    """ "Ours" is the first run or the trace. Steps are numbered as there."""

    def __init__(self, pair: StreamPair, divergence: StreamMismatch, kind: RunKind) -> None:
        self._pair, self._mismatch, self._offset = pair, divergence.mismatch, pair.step_offset
        self._identity, self._is_check = StreamId(divergence.process, divergence.mismatch.rank), kind is RunKind.CHECK
        self._our_name, self._their_name = map(kind.name_of, Role)
        self._is_in_both = self._identity in pair.reference and self._identity in pair.suspect
        self._passes_skipped = pair.passes_skipped(self._identity)
        self._num_ranks = len(divergence.on_each_rank)
        self._states = cache(self._read_states)

    def causes(self) -> list[Cause]:
        """First those that fed the tensor. For a resumed run, then whatever else it did not restore."""
        if not self._is_in_both:
            return []
        if (role := self._mismatch.only_on) and self._has_ended(role.peer):  # Its state is then of an earlier step.
            is_a_batch = self._offset and self._mismatch.phase is Phase.INPUT
            return list(self._batch(self._mismatch)) if is_a_batch else []
        found = list(self._feeding(self._mismatch))
        if self._offset and self._mismatch.phase is not Phase.INIT:
            first = self._offset + 1
            found += [*self._optimizer_state(), *self._settings(first), *self._loss_scale(first), *self._buffers(first)]
        return list({each.kind: each for each in reversed(found)}.values())[::-1]

    def generators_that_differ(self) -> dict[str, tuple[str, str]]:
        """Those that both runs had drawn from, as of the first record after the mismatch."""
        mismatch = self._mismatch
        if not self._is_in_both:
            return {}
        is_early = mismatch.phase is Phase.INPUT and not mismatch.occurrence
        early = self._differing(Item.GENERATOR, mismatch.step, Moment.START) if is_early else {}
        found = early | self._differing(Item.GENERATOR, mismatch.step, Moment.END)
        return {name: states for name, states in found.items() if all(states)}

    def placements_that_differ(self) -> dict[str, tuple[Placement, Placement]]:
        """A trace that has none recorded most likely had torch's own alignment."""
        if not self._is_in_both:
            return {}
        ours, theirs = (entries(each, Item.PLACEMENT) for each in self._states(self._mismatch.step, Moment.END))
        found = {}
        for name, placement in ((name, Placement.parse(text)) for name, text in theirs.items()):
            recorded = Placement.parse(ours[name]) if name in ours else placement._replace(misalignment=0)
            if recorded != placement and (name in ours or not ours):
                found[name] = recorded, placement
        return found

    @property
    def _streams(self) -> tuple[Stream, Stream]:
        return self._pair.reference[self._identity], self._pair.suspect[self._identity]

    def _has_ended(self, role: Role) -> bool:
        stream, offset = (self._streams[1], self._offset) if role is Role.SUSPECT else (self._streams[0], 0)
        return 0 < stream.last_finished_step() + offset < self._mismatch.step

    def _read_states(self, step: int, moment: Moment) -> tuple[State, State]:
        ours, theirs = self._streams
        return ours.state_at(step, moment), theirs.state_at(step - self._offset, moment)

    def _differing(self, item: Item, step: int, moment: Moment) -> dict[str, tuple[Any, Any]]:
        """What a stream has not recorded is unknown, and no difference."""
        if self._passes_skipped and (step, moment) == (self._offset + 1, Moment.START):  # They begin at other batches.
            return {}
        ours, theirs = (entries(each, item) for each in self._states(step, moment))
        return {name: (ours[name], theirs[name]) for name in ours if theirs.get(name, ours[name]) != ours[name]}

    def _feeding(self, mismatch: Mismatch) -> Iterator[Cause]:
        step, phase = mismatch.step, mismatch.phase
        if phase is Phase.INIT:
            yield from () if self._is_check else self._weights()
        elif phase is Phase.INPUT:
            yield from self._batch(mismatch)
            yield from self._generators(step, drawn_in=((step - 1, Moment.UPDATE), (step, Moment.END)))
        elif phase is Phase.UPDATE and not (mismatch.is_saved or mismatch.site.endswith(COPY)):
            yield from self._rewritten([mismatch.site], step)
            yield from self._buffers(step, only=mismatch.site)
            yield from self._optimizer_state()
            yield from self._settings(step)
        elif phase is Phase.REDUCED and (of_the_sum := [*self._lost_gradient(mismatch), *self._buckets(step)]):
            yield of_the_sum[0]
        else:
            yield from self._loss_scale(step) if phase is not Phase.FORWARD or mismatch.site == "loss" else ()
            yield from self._buffers(step)
            yield from self._generators(step, drawn_in=((step, Moment.START), (step, Moment.END)))

    def _lost_gradient(self, mismatch: Mismatch) -> Iterator[Cause]:
        if self._passes_skipped and mismatch.step == self._offset + 1:
            passes = count(self._passes_skipped, "backward pass", "backward passes")
            detail = (
                f"it resumed after {passes} of step {mismatch.step}, and its own gradients are right, "
                f"so the gradient that {mismatch.site} had accumulated by then was lost"
            )
            fix = "save and restore each parameter's .grad, or save only right after the optimizer's step"
            yield observed(causes.OPTIMIZER_STATE, detail, fix)

    def _buckets(self, step: int) -> Iterator[Cause]:
        found = self._differing(Item.BUCKETS, step, Moment.UPDATE)
        for ours, theirs in found.values() if self._num_ranks >= causes.FEWEST_FOR_AN_ORDER else ():
            detail = (
                f"all {self._num_ranks} ranks computed equal gradients, and DDP summed them in another order: "
                f"its buckets were {theirs} in the {self._their_name}, and {ours} in the {self._our_name}"
            )
            fix = "pass find_unused_parameters=True to DDP in both runs, so that it never rebuilds its buckets"
            yield observed(causes.REDUCTION_ORDER, detail, fix)

    def _weights(self) -> Iterator[Cause]:
        steps, are_all = lookup.steps_with_the_loaded_weights(self._pair.reference, self._pair.suspect)
        if are_all and steps and self._offset not in steps:
            whose = f"those of step {steps[0]}" if steps[0] else "the initial ones, so none were loaded"
            fix = f"pass --step-offset {steps[0]}, or auto" if steps[0] else "load the model's state when it resumes"
            yield observed(causes.MODEL_STATE, f"the weights are {whose}", fix)
        elif self._offset:
            detail = f"{self._mismatch.site} does not have its value of step {self._offset}"
            yield observed(causes.MODEL_STATE, detail, "save and load every parameter, in its own data type")

    def _batch(self, mismatch: Mismatch) -> Iterator[Cause]:
        ours, theirs = (lookup.batches(each, mismatch.site) for each in self._streams)
        our_digests, their_digests = ([digest for _, digest in each] for each in (ours, theirs))
        steps = sorted({step for step, digest in ours if digest == mismatch.suspect_digest} - {mismatch.step})
        if not steps or mismatch.suspect_digest not in their_digests:
            return
        here, there = their_digests.index(mismatch.suspect_digest), our_digests.index(mismatch.suspect_digest)
        goes_on_alike = all(one == other for one, other in zip(their_digests[here:], our_digests[there:], strict=False))
        is_shifted = goes_on_alike and mismatch.reference_digest not in their_digests[here:]
        detail = f"at step {mismatch.step}, the {self._their_name} has step {steps[0]}'s batch"
        if self._offset and 1 < steps[0] <= self._offset == mismatch.step - 1:
            detail += f", though it has the weights of step {self._offset}"
            fix = "if the checkpoint is written in the background, copy the weights first"
            yield observed(causes.DATA_POSITION, detail, f"restore the data loader's position; or {fix}")
        elif self._offset or is_shifted:
            fix = "restore the data loader's position and epoch" if self._offset else "start both at the same batch"
            yield observed(causes.DATA_POSITION, detail, fix)
        else:
            fix = "hand batches over in a fixed order, not as workers or threads finish them"
            yield observed(causes.ARRIVAL_ORDER, f"the same batches come in another order: {detail}", fix)

    def _generators(self, step: int, drawn_in: tuple[tuple[int, Moment], ...]) -> Iterator[Cause]:
        """One counts if it was drawn from between those two moments. Torch's come first: dropout draws from them."""
        before, after = (entries(self._states(*each)[0], Item.GENERATOR) for each in drawn_in)
        found = self._differing(Item.GENERATOR, step, Moment.END) | self._differing(Item.GENERATOR, step, Moment.START)
        for name in sorted(found, key=lambda name: not name.startswith("torch")):
            if before.get(name) != after.get(name):
                how = describe_difference(*found[name], self._our_name, self._their_name)
                if self._offset:
                    fix = "restore the generator last, after whatever draws from it, such as a DataLoader's iterator"
                elif have_other_seeds(*found[name]) is False:
                    fix = "give whatever draws besides training, such as an evaluation's DataLoader, its own generator"
                else:
                    fix = "give it the same seed in every run"
                yield observed(causes.GENERATOR_STATE, f"{name} differs at step {step} ({how})", fix)

    def _both_values(self, found: dict[str, tuple[Any, Any]]) -> str:
        listed = list(found.items())[:_MOST_LISTED]
        return "; ".join(
            f"{name} is {theirs} in the {self._their_name}, and {ours} in the {self._our_name}"
            for name, (ours, theirs) in listed
        )

    def _settings(self, step: int) -> Iterator[Cause]:
        if found := self._differing(Item.SETTING, step, Moment.UPDATE):
            fix = "restore the scheduler's state too" if self._offset else "give both runs the same settings"
            yield observed(causes.HYPERPARAMETER, f"at step {step}, {self._both_values(found)}", fix)

    def _loss_scale(self, step: int) -> Iterator[Cause]:
        if found := self._differing(Item.LOSS_SCALE, step, Moment.UPDATE):
            fix = "restore GradScaler's state too"
            yield observed(causes.HYPERPARAMETER, f"at step {step}, {self._both_values(found)}", fix)

    def _buffers(self, step: int, only: str | None = None) -> Iterator[Cause]:
        if names := [name for name in self._differing(Item.BUFFER, step, Moment.START) if only in (None, name)]:
            yield from self._rewritten(names, step)
            fix = "save and restore it, or make it persistent" if self._offset else "find what writes to it"
            yield observed(causes.MODEL_STATE, f"the buffer {names[0]} differs as step {step} begins", fix)

    def _rewritten(self, names: list[str], step: int) -> Iterator[Cause]:
        ours, theirs = (entries(each, Item.REWRITTEN) for each in self._states(step, Moment.END))
        for name in names:
            if (name in ours) != (name in theirs) and self._streams[0].knows_calls:
                whose = self._our_name if name in ours else self._their_name
                detail = f"the buffer {name} is written a second time when the {whose} recomputes its block"
                fix = "keep that module out of the checkpointed block, or skip the write when it is recomputed"
                yield observed(causes.RECOMPUTATION, detail, fix)

    def _optimizer_state(self) -> Iterator[Cause]:
        """As it was loaded, against the trace's at that step."""
        if not self._offset:
            return
        ours, theirs = self._streams
        right, loaded = lookup.optimizer_state_after(ours, self._offset), entries(theirs.state_at(), Item.LOADED)
        digests = {site: sorted(each[-1] for each in parts) for site, parts in loaded.items()}
        if wrong := [site for site in loaded if site in right and digests[site] != sorted(right[site])]:
            counts = self._differing(Item.STEP_COUNT, self._offset + 1, Moment.UPDATE)
            detail = self._describe_loaded(wrong[0], loaded[wrong[0]], right[wrong[0]])
            detail += f", and so for {len(wrong) - 1:,} more parameters" if len(wrong) > 1 else ""
            detail += f"; the step count of {self._both_values(counts)}" if counts else ""
            fix = "load the optimizer's state, for parameters in the same order and type"
            yield observed(causes.OPTIMIZER_STATE, detail, fix)

    def _describe_loaded(self, site: str, loaded: list[tuple[str, str, int]], right: list[int]) -> str:
        """`loaded` has the name, type and digest of each part of one parameter's state. `right` has the digests."""
        trace, step = self._streams[0], self._offset
        right_types = dict(entries(trace.state_at(step, Moment.END), Item.LAYOUT).get(site, ()))
        wrong = [each for each in loaded if each[-1] not in right]
        if not wrong:
            missing = [name for name in right_types if name not in (each[0] for each in loaded)]
            return f"the optimizer's {', '.join(missing) or 'state'} for {site} was not loaded"
        name, dtype, digest = max(wrong, key=lambda each: each[0] != "step")
        what = f"the optimizer's {name} for {site}"
        if dtype != right_types.get(name, dtype):
            return f"{what} was loaded as {dtype}, and the trace has {right_types[name]}"
        if not (owners := lookup.updates_with(trace, digest)):
            return f"{what} does not have its value of step {step}"
        nearest = min(owners, key=lambda key: (key.site != site, abs(key.step - step)))
        whose = f"that of step {nearest.step}" if nearest.site == site else f"another parameter's: {nearest.site}'s"
        return f"{what} is {whose}"
