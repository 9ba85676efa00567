"""Determinism checks from Python."""

import json
import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pairing.check.check_options import CheckOptions
from pairing.check.comparing import INTERRUPTED, check_determinism
from pairing.check.subjects import Command, Subject
from pairing.config.comparison import Allowable
from pairing.errors import UsageError
from pairing.patching import with_item
from pairing.report.result import result_json
from pairing.report.summary import summary
from pairing.script.launch.instruments import LaunchOptions, Pin
from pairing.script.launch.runner import CommandRunner, Outcome, check_command
from pairing.verdict.judgement import Verdict
from pairing.verdict.rules import judge, rules_of

__all__ = ["CheckResult", "Verdict", "check"]


@dataclass(frozen=True)
class CheckResult:
    verdict: Verdict
    summary: str
    """What `pairing check` prints."""
    result: dict[str, Any]
    """What `pairing check --json` prints."""

    def __bool__(self) -> bool:
        """So that `assert check(train)` can fail."""
        return self.verdict is Verdict.MATCH


@dataclass
class _Function:
    function: Callable[[], object]
    scratch: Path
    pins: tuple[Pin, ...] = ()
    """None: they would change the caller's own process."""

    def run(self, number: int, attach: LaunchOptions, deadline: float | None = None) -> Outcome:
        from pairing.script.hooks.attach import attach_to_call

        attach = CommandRunner((), self.scratch).prepare(attach)
        with with_item(os.environ, "PAIRING_RUN", str(number)):
            attach_to_call(self.function, attach)
        return Outcome.of(attach)


def check(
    subject: Callable[[], object] | Sequence[str],
    *,
    runs: int = 2,
    steps: int | None = None,
    max_steps: int | None = None,
    allow: Sequence[Allowable] = (),
    diagnose: bool = True,
    out: str | Path | None = None,
) -> CheckResult:
    """Runs a function, or a command such as `["python", "train.py"]`, several times and compares the runs.

    A function is called in this process, and its exceptions reach the caller. Diagnosis names its operator
    and line; only for a command does it go on to confirm a cause. With `out`, the run folder is kept.
    """
    options = CheckOptions(runs=runs, steps=steps, max_steps=max_steps, allow=tuple(allow), no_diagnose=not diagnose)
    if isinstance(subject, str):
        raise UsageError("give a command as a list of words, such as ['python', 'train.py']")
    if not callable(subject):
        check_command(subject)

    def make_subject(scratch: Path, logs: Path) -> Subject:
        return _Function(subject, scratch) if callable(subject) else Command(subject, {}, scratch, logs)

    with tempfile.TemporaryDirectory(prefix="pairing-") as temporary:
        state = check_determinism(make_subject, options, Path(out or temporary)).state
    if problem := rules_of(state).usage_problem:
        raise UsageError(problem)
    if state.ended and state.ended.cut_short == INTERRUPTED:
        raise KeyboardInterrupt
    return CheckResult(judge(state).verdict or Verdict.INCONCLUSIVE, summary(state), json.loads(result_json(state)))
