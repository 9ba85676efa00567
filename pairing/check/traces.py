"""Records a run's digests, and later compares another run with them."""

import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

import structlog

from pairing.check.against_trace import AgainstTrace, without_reruns
from pairing.check.agreement import files_that_differ, shared_flaws
from pairing.check.alone.device_tests import DeviceTests
from pairing.check.causes import NOT_RESUMED, cause
from pairing.check.check_events import LossGap, OddRun, ResumedFrom
from pairing.check.comparing import checked_launch, end_study, study
from pairing.check.lookup import find_step_offset, steps_with_the_loaded_weights
from pairing.check.reruns import Reruns, agree_up_to
from pairing.check.subjects import Command, failures_of_first_run
from pairing.compare.mismatch import Divergence, Mismatch, first_divergence
from pairing.compare.streams import TRACE_LINK, Extra, read_streams
from pairing.compare.trace import Manifest, Trace, begin_trace, is_unfinished, keep_finished_steps, write_trace
from pairing.config.comparison import Comparison, earliest
from pairing.config.network import ServerOptions
from pairing.errors import UsageError
from pairing.pair.coordinator.server import RunContext
from pairing.pair.local import run_locally
from pairing.probe.keys import Role
from pairing.record import Event
from pairing.script.launch.instruments import LaunchOptions, Limit
from pairing.script.launch.relaunch import Launch, replay_launch
from pairing.script.launch.runner import Outcome
from pairing.store.diagnoses import Covered, Diagnosed, Flawed
from pairing.store.events import Ended, Replayed, Started, Step
from pairing.store.folder import Journal
from pairing.store.from_streams import StreamMismatch, StreamPair, last_finished_step, num_passes, recorded_events
from pairing.store.handshake import in_environment
from pairing.store.kinds import RunKind
from pairing.store.state import RunState
from pairing.text import count
from pairing.verdict.judgement import Verdict
from pairing.verdict.rules import judge

log = structlog.get_logger()


def _train_recording(started: Started, out: Path | None, streams: Path, progress: RunContext) -> Journal:
    return run_locally(started, ServerOptions(), out, progress, worker_flags=("--record", str(streams)))


def record(path: Path, manifest: Manifest, out: Path | None, line: tuple[str, ...], progress: RunContext) -> Journal:
    """The trace holds every step that finished, however the job or this process ends."""
    started = Started(job=manifest.job, kind=RunKind.RECORD, command_line=line)
    begin_trace(path, manifest)
    try:
        if manifest.command:
            return _record_command(path, manifest, started, out)
        with tempfile.TemporaryDirectory(prefix="pairing-") as folder:
            Path(folder, TRACE_LINK).symlink_to(path.absolute())
            journal = _train_recording(started, out, Path(folder), progress)
            if judge(journal.state).verdict is None:
                write_trace(path, manifest, Path(folder))
            return journal
    finally:
        if is_unfinished(path):
            if kept := keep_finished_steps(path):
                log.warning(f"the trace has the {count(kept, 'step')} that finished")
            else:
                log.warning("no step finished, so there is no trace")


def _record_command(path: Path, manifest: Manifest, started: Started, out: Path | None) -> Journal:
    job = manifest.job
    with study(started, out) as (journal, scratch):
        command = Command(manifest.command, {}, scratch, journal.folder.logs)
        attach = checked_launch(job, job.step_limit, manifest.compare, deterministic=manifest.deterministic)
        outcome = command.run(1, replace(attach, probing=replace(attach.probing, trace_file=str(path.absolute()))))
        failures = failures_of_first_run(outcome)
        if outcome.streams and not failures:
            write_trace(path, manifest.model_copy(update={"files": outcome.file_digests}), outcome.folder)
        for event in recorded_events(outcome.streams):
            journal.record(event)
        end_study(journal, outcome, failures, None if outcome.streams else "the command ran no torch code")
    return journal


def verify_job(trace: Trace, started: Started, out: Path | None, progress: RunContext, *, reruns: bool) -> Journal:
    with study(started, out) as (journal, scratch):

        def run(job: Comparison, name: str) -> tuple[RunState, StreamPair]:
            (streams := scratch / f"{name}-streams").mkdir()
            alone = _train_recording(Started(job=job, kind=RunKind.RECORD), scratch / name, streams, progress)
            shutil.copytree(alone.folder.logs, journal.folder.logs / name.removeprefix("run"), dirs_exist_ok=True)
            is_cut_short = not alone.state.ended or bool(alone.state.ended.cut_short)
            return alone.state, StreamPair(trace.streams, read_streams(streams), job.max_steps, 0, is_cut_short)

        state, pair = run(started.job, "run")
        _record_comparison(journal, pair)
        if state.failure:
            journal.record(state.failure.model_copy(update={"role": Role.SUSPECT}))
        ending = state.ended or Ended(cut_short="it did not end")
        is_diverged = judge(journal.state).verdict is Verdict.DIVERGED and not (pair.is_cut_short or state.failure)
        if reruns and is_diverged and (divergences := pair.first_divergence()):
            state, again = run(started.job.run_again_up_to(divergences[0].mismatch.step), "again")
            if not (state.failure or again.is_cut_short):
                for event in _odd_job(journal.state, divergences[0], pair, again):
                    journal.record(event)
        journal.record(ending)
    return journal


def _odd_job(state: RunState, divergence: StreamMismatch, first: StreamPair, again: StreamPair) -> Iterator[Event]:
    step = divergence.mismatch.step
    if agree_up_to(divergence, again):
        yield OddRun(role=Role.SUSPECT, reruns=1, is_sudden=True, is_a_sighting=True)
    elif agree_up_to(divergence, replace(again, reference=first.suspect)):
        is_sudden = step > 1 and not state.handshake.differences(in_environment)
        yield OddRun(role=Role.REFERENCE, reruns=1, is_sudden=is_sudden, is_a_sighting=is_sudden)
    else:
        yield Replayed(step=step, role=Role.SUSPECT, unrepeated=(divergence.mismatch.rank,))


def _record_comparison(journal: Journal, pair: StreamPair) -> None:
    """With the widest gap between the losses, which is all that a trace can tell of a difference's size."""
    widest: LossGap | None = None
    partial_step = pair.step_offset + 1 if pair.passes_skipped(min(pair.reference)) else None
    for event in pair.events():
        journal.record(event)
        if not (isinstance(event, Step) and journal.state.findings.first) or event.step == partial_step:
            continue
        if len({repr(loss) for loss in event.losses.values()}) == len(Role):
            gap = LossGap(step=event.step, losses=event.losses)
            if not widest or gap.width > widest.width:
                widest = gap
    if widest:
        journal.record(widest)


def verify_command(
    trace: Trace, started: Started, out: Path | None, again: Manifest, step_offset: int | None, budget: float
) -> Journal:
    """`again` describes this run, as the trace's manifest does the recorded one. With no offset, it is looked for.

    `budget` is the seconds that reruns may take.
    """
    recorded, given = trace.manifest, step_offset or 0
    if (limit := recorded.job.step_limit) and limit <= given:
        raise UsageError(f"--step-offset {step_offset} is past the trace's {limit} steps")
    for name in set(again.compare) - recorded.files.keys():
        raise UsageError(f"--compare {name}: the trace has no digest of that file; record it again with --compare")

    with study(started, out) as (journal, scratch):
        command = Command(again.command, {}, scratch, journal.folder.logs)
        outcome = command.run(2, _launch_like(trace, again, earliest(limit and limit - given, again.job.step_limit)))
        offset = find_step_offset(trace.streams, outcome.streams) if step_offset is None else step_offset
        pair, shortfall = _pair_with(trace, outcome, offset, again.job.step_limit)
        if outcome.streams:
            _record_comparison(journal, pair)
        resumed = [ResumedFrom(step=offset, passes=pair.passes_skipped(min(trace.streams)))] if offset else []
        for event in [*resumed, *outcome.failed(Role.SUSPECT)]:
            journal.record(event)
        notes = [f"--step-offset auto found step {offset}"] if step_offset is None else []
        notes += [f"the trace's job failed or was killed after step {limit}"] if recorded.is_cut_short else []
        if notes and (covered := journal.state.last(Covered)):
            journal.record(covered.model_copy(update={"notes": (*covered.notes, *notes)}))

        found: Iterable[Event] = ()
        divergences = pair.first_divergence() if outcome.streams else []
        if judge(journal.state).verdict is Verdict.NOT_COMPARABLE and (first := journal.state.findings.first):
            found = [_repeat(partial(command.run, 2), outcome, first, offset)]
        elif step_offset is None and not offset and (start := _start_from_scratch(trace, outcome, divergences)):
            found = [start]
        elif divergences:
            found = _explain(journal, pair, outcome, command, budget)
        elif not outcome.failure:
            whole = {} if offset else recorded.files  # A resumed run writes only a part of each log.
            found = chain(files_that_differ(pair, whole, outcome), shared_flaws(outcome, partial(command.run, 2)))
        end_study(journal, outcome, found, shortfall)
    return journal


def _launch_like(trace: Trace, again: Manifest, steps: int | None) -> LaunchOptions:
    """It takes just the probes that the trace has, and stops in the process that the recording stopped in."""
    attach = checked_launch(again.job, steps, again.compare, deterministic=again.deterministic)
    last_process = max(trace.streams).process if trace.manifest.is_cut_short else 0
    limit = Limit(steps, None if Extra.PASSES in trace.lacks else steps, last_process)
    return replace(attach, limit=limit, probing=replace(attach.probing, without=trace.lacks))


def _pair_with(trace: Trace, outcome: Outcome, offset: int, limit: int | None) -> tuple[StreamPair, str | None]:
    """With how far the run fell short of the trace, if it ended by itself before that did."""
    last_step = earliest(trace.manifest.job.step_limit, limit and limit + offset)
    wanted, reached, unit = last_finished_step(trace.streams), last_finished_step(outcome.streams) + offset, "steps"
    is_one_step = not wanted
    if is_one_step:
        wanted, reached, unit = num_passes(trace.streams), num_passes(outcome.streams), "backward passes"
    is_short = bool(outcome.streams) and not outcome.failure and reached < min(wanted, last_step or wanted)
    files = outcome.files_against(trace.manifest.files)
    if offset:  # A resumed run may write only a part of an array.
        files = {name: files[name] for name in outcome.options.saving.files}
    pair = StreamPair(
        trace.streams,
        outcome.streams,
        last_step=reached if is_short and not is_one_step else last_step,
        step_offset=offset,
        is_cut_short=bool(outcome.failure) or (is_one_step and reached < wanted) or is_short,
        files=files,
        compares_saves=outcome.options.saving.saves,
    )
    return pair, f"it ended after {reached:,} of the trace's {wanted:,} {unit}" if is_short else None


def _start_from_scratch(trace: Trace, outcome: Outcome, divergences: list[StreamMismatch]) -> Diagnosed | None:
    """A run that should resume, and trains from the start instead, agrees with the trace in every bit."""
    steps, are_all = steps_with_the_loaded_weights(trace.streams, outcome.streams)
    if divergences:
        is_initial = are_all and 0 in steps
        return Diagnosed(mismatch=divergences[0].mismatch, cause=cause(NOT_RESUMED, True)) if is_initial else None
    if not (first := next(chain.from_iterable(outcome.streams.values()), None)):
        return None
    return Flawed(mismatch=Mismatch(**first.key._asdict(), ordinal=0), cause=cause(NOT_RESUMED, True))


def _repeat(launch: Launch, outcome: Outcome, first: Divergence, offset: int) -> Replayed:
    """Another environment is an excuse only for a script that repeats itself."""
    step, ordinals = first.mismatch.step, {each.rank: each.ordinal for each in first.mismatches}
    if isinstance(replay := replay_launch(outcome, step - offset, ordinals, 1, launch), str):
        return Replayed(step=step, role=Role.SUSPECT, times=0, failure=replay)
    unrepeated = first_divergence(replay.differences[0])
    return Replayed(step=step, role=Role.SUSPECT, unrepeated=unrepeated.ranks if unrepeated else ())


def _explain(journal: Journal, pair: StreamPair, outcome: Outcome, command: Command, budget: float) -> Iterable[Event]:
    divergence, deadline = pair.first_divergence()[0], time.monotonic() + budget
    if not budget or outcome.failure:
        return without_reruns(pair, divergence)
    reruns, changes = Reruns(command, 2, deadline, log.info), journal.state.handshake.differences(in_environment)
    return AgainstTrace(pair, divergence, outcome, reruns, changes).events(DeviceTests(journal, deadline, log.info))
