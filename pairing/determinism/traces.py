"""Records a run's digests, and later compares another run with them."""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from pairing.attach.options import AttachOptions, Pin
from pairing.attribution.replay import Replay
from pairing.compare.mismatch import first_divergence
from pairing.compare.streams import read_streams
from pairing.compare.trace import Manifest, Trace, write_trace
from pairing.config.network import ServerOptions
from pairing.coordinator.server import RunContext
from pairing.determinism.check import study
from pairing.determinism.subjects import Command
from pairing.errors import UsageError
from pairing.fleet.local import run_locally
from pairing.probe.keys import Role
from pairing.store.events import Ended, Replayed, RunKind, Started
from pairing.store.folder import Journal
from pairing.store.from_streams import StreamPair, recorded_events
from pairing.verdict.rules import Verdict, judge


def _attach_options(manifest: Manifest, steps: int | None) -> AttachOptions:
    job = manifest.job
    return AttachOptions(stop_after=steps, deterministic=manifest.deterministic, inject=list(job.inject), seed=job.seed)


def _train_recording(started: Started, out: Path | None, streams: Path, progress: RunContext) -> Journal:
    return run_locally(started, ServerOptions(), out, progress, worker_flags=("--record", str(streams)))


def record(path: Path, manifest: Manifest, out: Path | None, line: tuple[str, ...], progress: RunContext) -> Journal:
    """Writes the trace only if the run reached its end."""
    started = Started(job=manifest.job, kind=RunKind.RECORD, command_line=line)

    def keep(streams: Path) -> None:
        write_trace(path, manifest.model_copy(update={"num_streams": len(read_streams(streams))}), streams)

    if not manifest.command:
        with tempfile.TemporaryDirectory(prefix="pairing-") as folder:
            journal = _train_recording(started, out, Path(folder), progress)
            if judge(journal.state).verdict is None:
                keep(Path(folder))
        return journal

    with study(started, out) as (journal, scratch):
        command = Command(manifest.command, {}, scratch, journal.folder.logs)
        outcome = command.run(1, _attach_options(manifest, manifest.job.steps))
        for event in [*recorded_events(outcome.streams), *outcome.failed(Role.REFERENCE)]:
            journal.record(event)
        journal.record(Ended(cut_short=None if outcome.streams else "the command ran no torch code"))
        if judge(journal.state).verdict is None:
            keep(outcome.folder)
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


def verify_command(trace: Trace, started: Started, out: Path | None, again: Manifest, step_offset: int) -> Journal:
    """`again` describes this run, as the trace's manifest does the recorded one."""
    job = again.job
    limits = (trace.manifest.job.steps, job.steps and job.steps + step_offset)
    last_step = min(filter(None, limits), default=None)
    if last_step is not None and last_step <= step_offset:
        raise UsageError(f"--step-offset {step_offset} is past the trace's {last_step} steps")
    with study(started, out) as (journal, scratch):
        command = Command(again.command, {}, scratch, journal.folder.logs)
        attach = _attach_options(again, last_step and last_step - step_offset)
        outcome = command.run(2, attach)
        pair = StreamPair(trace.streams, outcome.streams, last_step, step_offset, bool(outcome.failure))
        for event in [*(pair.events() if outcome.streams else ()), *outcome.failed(Role.SUSPECT)]:
            journal.record(event)
        if judge(journal.state).verdict is Verdict.NOT_COMPARABLE and (first := journal.state.findings.first):
            # Another environment is an excuse only for a script that repeats itself.
            step = first.mismatch.step - step_offset
            ordinals = {each.rank: each.ordinal for each in first.mismatches}
            replay = Replay(outcome.by_rank(), step, ordinals)
            replay.run(lambda: command.run(2, replace(attach, stop_after=step, pins=[Pin.LEFTOVER])).by_rank(), times=1)
            unrepeated = first_divergence(replay.differences[0])
            journal.record(
                Replayed(step=first.mismatch.step, role=Role.SUSPECT, unrepeated=unrepeated.ranks if unrepeated else ())
            )
    return journal
