"""`pairing check`, `pairing record` and `pairing verify`"""

import re
import shlex
import sys
from functools import partial
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from pairing.check.check_options import CheckOptions, parse_vary
from pairing.cli.flags import (
    GROUPS,
    JOB,
    OUTPUT,
    TRACE_JOB,
    ConfigFlag,
    JobFlags,
    OutputFlags,
    TraceJobFlags,
    UserCommand,
)
from pairing.compare.trace import Manifest, check_traceable, check_writable, open_trace
from pairing.config.comparison import earliest, updated
from pairing.config.options import parse_duration
from pairing.config.presets import for_trace, with_config
from pairing.errors import UsageError
from pairing.store.events import Started
from pairing.store.kinds import RunKind

_DEFAULTS = CheckOptions()


def check(
    *,
    options: Annotated[CheckOptions, Parameter(name="*", group=GROUPS["Parameters"])] = _DEFAULTS,
    output: OutputFlags = OUTPUT,
    command: UserCommand = (),
) -> int:
    """Run an unmodified training script twice and compare: `pairing check -- python train.py`.

    In the command, {run_dir} becomes a fresh folder for each launch, and {port} a free port.
    """
    from pairing.check.agreement import MAX_SETTLING
    from pairing.check.comparing import check_determinism
    from pairing.check.reruns import MAX_RERUNS
    from pairing.check.subjects import Command
    from pairing.cli import terminal

    terminal.configure_logs()
    varied = parse_vary(options.vary)
    terminal.announce_launches(command, options.num_runs + 1 + (MAX_SETTLING if options.no_diagnose else MAX_RERUNS))
    with terminal.spinner("running the command"):
        subject = partial(Command, command, varied)
        journal = check_determinism(subject, options, output.out, tuple(sys.argv[1:]), terminal.log.info)
    return terminal.conclude(journal, output)


def record(
    *,
    trace: Path,
    deterministic: bool = False,
    compare: tuple[str, ...] = (),
    flags: JobFlags = JOB,
    config: ConfigFlag = None,
    output: OutputFlags = OUTPUT,
    command: UserCommand = (),
) -> int:
    """Store one run's digests, of the built-in job or of `-- COMMAND`, to verify against later.

    Args:
        trace: The new file to write.
        deterministic: Turn on torch's deterministic algorithms in the command, now and at each verify.
        compare: A file that the command writes, and that must be the same at each verify. Repeatable.
    """
    from pairing.check import traces
    from pairing.cli import terminal

    job = for_trace(with_config(flags.given(), config))
    check_traceable(job)
    job = terminal.preflight(job, command, RunKind.RECORD, most_launches=1)
    check_writable(trace)
    if compare and not command:
        raise UsageError("--compare is for a command's files; the built-in job writes none")
    if deterministic and not command:
        raise UsageError("--deterministic is for a command; the built-in job always is, so drop it")
    if job.allow:
        raise UsageError("--allow is for a verdict, and a recording has none; give it to `pairing verify`")
    manifest = Manifest(job=job, command=command, deterministic=deterministic, compare=compare)
    journal = traces.record(trace, manifest, output.out, tuple(sys.argv[1:]), terminal.progress)
    if trace.exists():
        terminal.log.info("trace written", trace=str(trace), bytes=trace.stat().st_size)
    return terminal.conclude(journal, output)


def verify(
    *,
    trace: Path,
    step_offset: str = "0",
    compare: tuple[str, ...] = (),
    strict: bool = False,
    vary: tuple[str, ...] = (),
    no_diagnose: bool = False,
    diagnose_budget: str = _DEFAULTS.diagnose_budget,
    flags: TraceJobFlags = TRACE_JOB,
    output: OutputFlags = OUTPUT,
    command: UserCommand = (),
) -> int:
    """Run again, here and now, against a stored trace: `pairing verify --trace FILE -- python train.py`.

    A trace of the built-in job takes no command, and has that job's options.

    Args:
        trace: A file from `pairing record`.
        step_offset: The command resumes from the recorded run's state after this step. auto finds it by the weights.
        compare: A file that the command writes, and that must be the same as when it was recorded. Repeatable.
        strict: A warning about the script gives `diverged`.
        vary: A difference in environment that must not matter, such as OMP_NUM_THREADS or torch. Repeatable.
        no_diagnose: Skip the reruns that find the odd run, the operator, the line and the cause.
        diagnose_budget: The most time to spend on those reruns.
    """
    from pairing.check.agreement import MAX_SETTLING
    from pairing.check.reruns import MAX_RERUNS
    from pairing.check.traces import verify_command, verify_job
    from pairing.cli import terminal

    if not re.fullmatch(r"\+?\d+|auto", step_offset := step_offset.strip().lower()):
        raise UsageError(f"--step-offset {step_offset}: give a step from 0, or auto")
    budget = 0 if no_diagnose else parse_duration(diagnose_budget)
    stored, offset = open_trace(trace), None if step_offset == "auto" else int(step_offset)
    recorded = stored.manifest
    if recorded.command and not command:
        line = shlex.join(recorded.command)
        raise UsageError(f"{trace} is of a command, which is never run from a file; add: -- {line}")
    if not recorded.command and (command or offset != 0 or compare):
        raise UsageError(f"{trace} is of the built-in job, so it takes no command, --step-offset or --compare")
    job = with_config(flags.given(), None)
    if not command:
        not_repeated = {"inject": (), "save_models": None, "checkpoint_every": None, "checkpoint_dir": None}
        limit = {"max_steps": earliest(recorded.job.max_steps, job.max_steps)}
        job = updated(recorded.job, **not_repeated | job.model_dump(exclude_unset=True) | limit)
    check_traceable(job)
    job = terminal.preflight(
        job, command, RunKind.VERIFY, most_launches=1 + (MAX_SETTLING if no_diagnose else MAX_RERUNS)
    )
    names = tuple(item.partition("=")[0] for item in vary)
    started = Started(
        kind=RunKind.VERIFY,
        job=job,
        vary=names,
        strict=strict,
        command_line=tuple(sys.argv[1:]),
        trace_injected=recorded.job.inject,
    )
    if command:
        files = tuple(dict.fromkeys(recorded.compare + compare))
        again = recorded.model_copy(update={"job": job, "command": command, "compare": files})
        return terminal.conclude(verify_command(stored, started, output.out, again, offset, budget), output)
    return terminal.conclude(verify_job(stored, started, output.out, terminal.progress, reruns=bool(budget)), output)
