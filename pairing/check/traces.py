"""Records a run's digests, and later compares another run with them."""

import shutil
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

import structlog

from pairing.check.agreement import files_that_differ, shared_flaws
from pairing.check.causes import NOT_RESUMED, UNKNOWN, cause
from pairing.check.comparing import checked_launch, end_study, study
from pairing.check.lookup import find_step_offset, steps_with_the_loaded_weights
from pairing.check.state_causes import Explanation
from pairing.check.subjects import Command, failures_of_first_run
from pairing.compare.mismatch import Divergence, Mismatch, first_divergence
from pairing.compare.streams import TRACE_LINK, Extra, read_streams
from pairing.compare.trace import Manifest, Trace, begin_trace, is_unfinished, keep_finished_steps, write_trace
from pairing.config.comparison import earliest
from pairing.config.network import ServerOptions
from pairing.errors import UsageError
from pairing.pair.coordinator.server import RunContext
from pairing.pair.local import run_locally
from pairing.probe.keys import Role
from pairing.record import Event
from pairing.script.launch.instruments import LaunchOptions, Limit
from pairing.script.launch.relaunch import Launch, replay_launch
from pairing.script.launch.runner import Outcome
from pairing.store.diagnoses import Cause, Covered, Diagnosed, Flawed
from pairing.store.events import Ended, Replayed, Started
from pairing.store.folder import Journal
from pairing.store.from_streams import StreamMismatch, StreamPair, last_finished_step, num_passes, recorded_events
from pairing.store.kinds import RunKind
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


def verify_job(trace: Trace, started: Started, out: Path | None, progress: RunContext) -> Journal:
    with study(started, out) as (journal, scratch):
        (streams := scratch / "streams").mkdir()
        alone = _train_recording(Started(job=started.job, kind=RunKind.RECORD), scratch / "run", streams, progress)
        shutil.copytree(alone.folder.logs, journal.folder.logs, dirs_exist_ok=True)
        ending = alone.state.ended or Ended(cut_short="it did not end")
        pair = StreamPair(trace.streams, read_streams(streams), started.job.max_steps, 0, bool(ending.cut_short))
        for event in pair.events():
            journal.record(event)
        if alone.state.failure:
            journal.record(alone.state.failure.model_copy(update={"role": Role.SUSPECT}))
        journal.record(ending)
    return journal


def verify_command(
    trace: Trace, started: Started, out: Path | None, again: Manifest, step_offset: int | None
) -> Journal:
    """`again` describes this run, as the trace's manifest does the recorded one. With no offset, it is looked for."""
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
        for event in [*(pair.events() if outcome.streams else ()), *outcome.failed(Role.SUSPECT)]:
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
            found = _explain(pair, divergences[0])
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


def _explain(pair: StreamPair, divergence: StreamMismatch) -> list[Diagnosed]:
    causes = Explanation(pair, divergence, RunKind.VERIFY).causes()
    if not causes and pair.step_offset:
        detail = "the resumed run differs, though no state that the trace records does"
        fix = "check that it restores its place in the data, and every private generator"
        causes = [Cause(kind=UNKNOWN, detail=detail, confirmed=False, fix=fix)]
    return [Diagnosed(mismatch=divergence.mismatch, cause=each, source=divergence.source) for each in causes]
