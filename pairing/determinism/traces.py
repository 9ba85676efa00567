"""Records a run's digests, and later compares another run with them."""

import shutil
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

import structlog

from pairing.attach.findings import lack_of_training, unequal_parameters
from pairing.attach.launcher import Outcome
from pairing.attach.options import AttachOptions, Pin
from pairing.attribution.replay import Replay
from pairing.compare.mismatch import Divergence, Mismatch, first_divergence
from pairing.compare.streams import TRACE_LINK, read_streams
from pairing.compare.trace import Manifest, Trace, begin_trace, is_unfinished, keep_finished_steps, write_trace
from pairing.config.job import earliest
from pairing.config.network import ServerOptions
from pairing.coordinator.server import RunContext
from pairing.determinism.agreement import files_that_differ, shared_flaws
from pairing.determinism.causes import NOT_RESUMED, UNKNOWN, cause
from pairing.determinism.check import study
from pairing.determinism.explanation import Explanation
from pairing.determinism.lookup import find_step_offset, steps_with_the_loaded_weights
from pairing.determinism.subjects import Command, unwritten_files
from pairing.errors import UsageError
from pairing.fleet.local import run_locally
from pairing.probe.keys import Role
from pairing.store.events import Cause, Diagnosed, Ended, Event, Flawed, Replayed, RunKind, Started
from pairing.store.folder import Journal
from pairing.store.from_streams import StreamMismatch, StreamPair, last_finished_step, num_passes, recorded_events
from pairing.verdict.explanation import count
from pairing.verdict.judgement import Verdict
from pairing.verdict.rules import judge

log = structlog.get_logger()


def _attach_options(manifest: Manifest, steps: int | None) -> AttachOptions:
    job = manifest.job
    return AttachOptions(
        reuses_digests=True,
        stop_after=steps,
        max_passes=steps,
        deterministic=manifest.deterministic,
        trace_format=manifest.format,
        compare=list(manifest.compare),
        compares_saves="files-differ" not in job.allow,
        inject=list(job.inject),
        seed=job.seed,
    )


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
            kept = keep_finished_steps(path)
            log.warning(
                f"the trace has the {count(kept, 'step')} that finished"
                if kept
                else "no step finished, so there is no trace"
            )


def _record_command(path: Path, manifest: Manifest, started: Started, out: Path | None) -> Journal:
    with study(started, out) as (journal, scratch):
        command = Command(manifest.command, {}, scratch, journal.folder.logs)
        attach = replace(_attach_options(manifest, manifest.job.step_limit), trace_file=str(path.absolute()))
        outcome = command.run(1, attach)
        failures = outcome.failed(Role.REFERENCE) + unwritten_files(outcome, Role.REFERENCE)
        if outcome.streams and not failures:
            write_trace(path, manifest.model_copy(update={"files": outcome.file_digests}), outcome.folder)
        for event in chain(
            recorded_events(outcome.streams), lack_of_training(outcome), unequal_parameters(outcome), failures
        ):
            journal.record(event)
        journal.record(Ended(cut_short=None if outcome.streams else "the command ran no torch code"))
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
        attach = _attach_options(again, earliest(limit and limit - given, again.job.step_limit))
        attach = replace(attach, stop_from_process=max(trace.streams).process if recorded.is_cut_short else 0)
        outcome = command.run(2, attach)
        offset = find_step_offset(trace.streams, outcome.streams) if step_offset is None else step_offset
        pair, shortfall = _pair_with(trace, outcome, offset, again.job.step_limit)
        for event in [*(pair.events() if outcome.streams else ()), *outcome.failed(Role.SUSPECT)]:
            journal.record(event)
        notes = [f"--step-offset auto found step {offset}"] if step_offset is None else []
        notes += [f"the trace's job failed or was killed after step {limit}"] if recorded.is_cut_short else []
        if notes and (covered := journal.state.covered):
            journal.record(covered.model_copy(update={"notes": (*covered.notes, *notes)}))

        found: Iterable[Event] = ()
        divergences = pair.first_divergence() if outcome.streams else []
        if judge(journal.state).verdict is Verdict.NOT_COMPARABLE and (first := journal.state.findings.first):
            found = [_repeat(command, attach, outcome, first, offset)]
        elif step_offset is None and not offset and (start := _start_from_scratch(trace, outcome, divergences)):
            found = [start]
        elif divergences:
            found = _explain(pair, divergences[0])
        elif not outcome.failure:
            whole = {} if offset else recorded.files  # A resumed run writes only a part of each log.
            found = chain(files_that_differ(pair, whole, outcome), shared_flaws(outcome, partial(command.run, 2)))
        for event in chain(lack_of_training(outcome), unequal_parameters(outcome), found):
            journal.record(event)
        journal.record(Ended(cut_short=shortfall))
    return journal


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
        files = {name: files[name] for name in outcome.options.compare}
    pair = StreamPair(
        trace.streams,
        outcome.streams,
        last_step=reached if is_short and not is_one_step else last_step,
        step_offset=offset,
        is_cut_short=bool(outcome.failure) or (is_one_step and reached < wanted) or is_short,
        files=files,
        compares_saves=outcome.options.compares_saves,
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


def _repeat(command: Command, attach: AttachOptions, outcome: Outcome, first: Divergence, offset: int) -> Replayed:
    """Another environment is an excuse only for a script that repeats itself."""
    step = first.mismatch.step - offset
    replay = Replay(outcome.by_rank(), step, {each.rank: each.ordinal for each in first.mismatches})
    replay.run(lambda: command.run(2, replace(attach, stop_after=step, pins=[Pin.LEFTOVER])).by_rank(), times=1)
    unrepeated = first_divergence(replay.differences[0])
    return Replayed(step=first.mismatch.step, role=Role.SUSPECT, unrepeated=unrepeated.ranks if unrepeated else ())


def _explain(pair: StreamPair, divergence: StreamMismatch) -> list[Diagnosed]:
    causes = Explanation(pair, divergence, RunKind.VERIFY).causes()
    if not causes and pair.step_offset:
        detail = "the resumed run differs, though no state that the trace records does"
        fix = "check that it restores its place in the data, and every private generator"
        causes = [Cause(kind=UNKNOWN, detail=detail, confirmed=False, fix=fix)]
    return [Diagnosed(mismatch=divergence.mismatch, cause=each, source=divergence.source) for each in causes]
