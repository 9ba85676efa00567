"""Going on with a stopped run, so that its findings are kept and nothing is counted twice."""

import shutil
from pathlib import Path

from pairing.compare.mismatch import Mismatch
from pairing.config.comparison import Comparison
from pairing.config.options import flag_of
from pairing.errors import Failure, UsageError, file_errors
from pairing.report.outputs import write_outputs
from pairing.store.events import Checkpointed, Detected, Started, Step
from pairing.store.folder import Journal, RunFolder, check_unused
from pairing.store.handshake import Joined, differing, identifiers, in_environment, in_job
from pairing.store.kinds import RunKind
from pairing.store.state import RunState
from pairing.verdict.judgement import Verdict
from pairing.verdict.rules import judge


def can_restart(state: RunState) -> bool:
    """After a crash or a stall of the built-in job, once it has begun."""
    failed, can_resume = state.failure, state.workload_kind and state.workload.replays_in_place
    return bool(failed and failed.failure is not Failure.USAGE and can_resume and not state.training.final_digests)


def job_to_run(asked: Comparison, resume_from: Path | None) -> Comparison:
    """A resumed run keeps its job. Flags may repeat it, but not change it."""
    if resume_from is None:
        return asked
    state = RunState.of(RunFolder(resume_from).events())
    for name in asked.model_fields_set - {"preset"}:
        if getattr(asked, name) not in (vars(state.job).get(name), vars(state.started.job).get(name)):
            raise UsageError(f"--resume keeps the run's own job, so {flag_of(name)} cannot change")
    return state.job


def resume(path: Path, wanted: Started, out: Path | None = None) -> Journal:
    """With another folder as `out`, the run goes on in a copy."""
    folder = RunFolder(path)
    state = RunState.of(folder.events())
    if folder.is_in_use():
        raise UsageError(f"--resume {path}: that run is still going")
    # A run that was killed between its final digests and its result has a verdict still to reach.
    has_finished = state.training.final_digests and judge(state).verdict is not Verdict.INCONCLUSIVE
    if has_finished or state.kind in (RunKind.CHECK, RunKind.VERIFY):
        raise UsageError(f"--resume {path}: that run has finished; read it with `pairing status`")
    if state.training.last_step and not state.workload.replays_in_place:
        raise UsageError(f"--resume {path}: a script's run cannot be resumed; pair it again")
    if state.kind.roles != wanted.roles:
        raise UsageError(f"--resume {path}: resume it with `pairing {'run' if state.compares else 'train'}`")
    if out and out.resolve() != path.resolve():
        check_unused(out)
        with file_errors(f"--out {out}"):
            folder = RunFolder(Path(shutil.copytree(path, out, dirs_exist_ok=True)))
    return Journal(folder, state, write_outputs)


class ResumedRun:
    """What a run had stored before it resumed. The steps since its checkpoint are done a second time."""

    def __init__(self, journal: Journal) -> None:
        state = journal.state
        self._ranks = {role: dict(ranks) for role, ranks in state.handshake.ranks.items()}
        self._last_step = state.training.steps if state.training.last_step else -1
        self._wire_bytes = state.training.last_step.wire_bytes if state.training.last_step else 0
        events = journal.folder.events() if state.interruptions else ()
        since = saved.step if (saved := state.last(Checkpointed)) else -1
        found = (event for event in events if isinstance(event, Detected | Mismatch))
        self._stored = {(event.event, _identity(event)) for event in found if _mismatch_in(event).step > since}
        self._steps_with_news: set[int] = set()

    def what_changed(self, joined: Joined) -> str | None:
        """An earlier finding must not end up against other hardware, or in another job."""
        before = self._ranks[joined.role].get(joined.rank)
        if not before or self._last_step < 0:
            return None
        places = [{"host": each.host, "device id": each.device.id} for each in (before, joined)]
        changes = [*in_job(before, joined), *in_environment(before, joined), *differing(*places)]
        if before.system and not changes and not _is_the_same_system(before, joined):
            changes.append("machine")
        return f"its {', '.join(changes)} changed since the run began; start a new one" if changes else None

    def is_new(self, event: Detected | Mismatch) -> bool:
        """A mismatch that was only detected when the run stopped is still to be measured."""
        if self._stored and {(event.event, _identity(event)), ("mismatch", _identity(event))} & self._stored:
            return False
        if (step := _mismatch_in(event).step) <= self._last_step:
            self._steps_with_news.add(step)
        return True

    def news_in(self, step: Step) -> Step | None:
        wire_bytes = self._wire_bytes + step.wire_bytes
        if step.step > self._last_step:
            return step.model_copy(update={"wire_bytes": wire_bytes})
        if step.step in self._steps_with_news:
            return Step(step=step.step, complete=False, mismatched=step.mismatched, wire_bytes=wire_bytes)
        return None


def _mismatch_in(event: Detected | Mismatch) -> Mismatch:
    return event.mismatch if isinstance(event, Detected) else event


def _identity(event: Detected | Mismatch) -> str:
    return _mismatch_in(event).model_dump_json(exclude={"difference", "fetch_failed"})


def _is_the_same_system(before: Joined, now: Joined) -> bool:
    """By its own name, its boot id or a GPU, whatever `--host` calls it."""
    ours, theirs = (identifiers([each.model_copy(update={"host": ""})]) for each in (before, now))
    return bool(ours & theirs)
