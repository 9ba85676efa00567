"""Records a run's digests, and later compares another run with them."""

import shutil
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
from pathlib import Path

from pairing.attach.launcher import Outcome
from pairing.attach.options import AttachOptions, Pin
from pairing.attribution.replay import Replay
from pairing.compare.mismatch import Divergence, first_divergence
from pairing.compare.streams import read_streams
from pairing.compare.trace import Manifest, Trace, write_trace
from pairing.config.network import ServerOptions
from pairing.coordinator.server import RunContext
from pairing.determinism.causes import UNKNOWN
from pairing.determinism.check import study
from pairing.determinism.explanation import Explanation
from pairing.determinism.lookup import find_step_offset
from pairing.determinism.subjects import Command, unwritten_files
from pairing.determinism.warnings import files_that_differ, unsorted_listings
from pairing.errors import UsageError
from pairing.fleet.local import run_locally
from pairing.probe.keys import Role
from pairing.store.events import Cause, Diagnosed, Ended, Event, Replayed, RunKind, Started
from pairing.store.folder import Journal
from pairing.store.from_streams import StreamMismatch, StreamPair, backward_passes, recorded_events
from pairing.verdict.judgement import Verdict
from pairing.verdict.rules import judge


def _attach_options(manifest: Manifest, steps: int | None) -> AttachOptions:
    job = manifest.job
    return AttachOptions(
        reuses_digests=True,
        stop_after=steps,
        max_passes=steps,
        deterministic=manifest.deterministic,
        trace_format=manifest.format,
        compare=list(manifest.compare),
        inject=list(job.inject),
        seed=job.seed,
    )


def _train_recording(started: Started, out: Path | None, streams: Path, progress: RunContext) -> Journal:
    return run_locally(started, ServerOptions(), out, progress, worker_flags=("--record", str(streams)))


def record(path: Path, manifest: Manifest, out: Path | None, line: tuple[str, ...], progress: RunContext) -> Journal:
    """Writes the trace only if the run reached its end."""
    started = Started(job=manifest.job, kind=RunKind.RECORD, command_line=line)

    def keep(streams: Path, files: dict[str, str]) -> None:
        write_trace(
            path, manifest.model_copy(update={"num_streams": len(read_streams(streams)), "files": files}), streams
        )

    if not manifest.command:
        with tempfile.TemporaryDirectory(prefix="pairing-") as folder:
            journal = _train_recording(started, out, Path(folder), progress)
            if judge(journal.state).verdict is None:
                keep(Path(folder), {})
        return journal

    with study(started, out) as (journal, scratch):
        command = Command(manifest.command, {}, scratch, journal.folder.logs)
        outcome = command.run(1, _attach_options(manifest, manifest.job.steps))
        for event in [
            *recorded_events(outcome.streams),
            *outcome.failed(Role.REFERENCE),
            *unwritten_files(outcome, Role.REFERENCE),
        ]:
            journal.record(event)
        journal.record(Ended(cut_short=None if outcome.streams else "the command ran no torch code"))
        if judge(journal.state).verdict is None:
            keep(outcome.folder, outcome.file_digests)
    return journal


def verify_job(trace: Trace, started: Started, out: Path | None, progress: RunContext) -> Journal:
    with study(started, out) as (journal, scratch):
        (streams := scratch / "streams").mkdir()
        alone = _train_recording(Started(job=started.job, kind=RunKind.RECORD), scratch / "run", streams, progress)
        shutil.copytree(alone.folder.logs, journal.folder.logs, dirs_exist_ok=True)
        ending = alone.state.ended or Ended(cut_short="it did not end")
        for event in StreamPair(trace.streams, read_streams(streams), is_cut_short=bool(ending.cut_short)).events():
            journal.record(event)
        if alone.state.failure:
            journal.record(alone.state.failure.model_copy(update={"role": Role.SUSPECT}))
        journal.record(ending)
    return journal


def verify_command(
    trace: Trace, started: Started, out: Path | None, again: Manifest, step_offset: int | None
) -> Journal:
    """`again` describes this run, as the trace's manifest does the recorded one. With no offset, it is looked for."""
    recorded, steps = trace.manifest, again.job.steps
    if recorded.job.steps and recorded.job.steps <= (step_offset or 0):
        raise UsageError(f"--step-offset {step_offset} is past the trace's {recorded.job.steps} steps")
    for name in set(again.compare) - recorded.files.keys():
        raise UsageError(f"--compare {name}: the trace has no digest of that file; record it again with --compare")

    def last_step(offset: int) -> int | None:
        return min(filter(None, (recorded.job.steps, steps and steps + offset)), default=None)

    with study(started, out) as (journal, scratch):
        command, limit = Command(again.command, {}, scratch, journal.folder.logs), last_step(step_offset or 0)
        attach = _attach_options(again, limit and limit - (step_offset or 0))
        outcome = command.run(2, attach)
        offset = find_step_offset(trace.streams, outcome.streams) if step_offset is None else step_offset
        # With no optimizer, --steps ends it in the midst of the trace's one long step.
        is_cut_short = bool(outcome.failure) or any(
            each.count == steps for each in backward_passes(Role.SUSPECT, outcome.streams)
        )
        files = {name: (recorded.files[name], outcome.file_digests.get(name)) for name in again.compare}
        pair = StreamPair(trace.streams, outcome.streams, last_step(offset), offset, is_cut_short, files)
        for event in [*(pair.events() if outcome.streams else ()), *outcome.failed(Role.SUSPECT)]:
            journal.record(event)
        if step_offset is None and (covered := journal.state.covered):
            journal.record(
                covered.model_copy(update={"notes": (*covered.notes, f"--step-offset auto found step {offset}")})
            )

        found: Iterable[Event] = ()
        if judge(journal.state).verdict is Verdict.NOT_COMPARABLE and (first := journal.state.findings.first):
            found = [_repeat(command, attach, outcome, first, offset)]
        elif divergences := pair.first_divergence() if outcome.streams else []:
            found = _explain(pair, divergences[0])
        elif not outcome.failure:
            whole = {} if offset else recorded.files  # A resumed run writes only a part of each log.
            found = chain(files_that_differ(whole, outcome), unsorted_listings(command, outcome, 2, attach))
        for event in found:
            journal.record(event)
    return journal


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
