"""`pairing check`"""

import sys
from typing import Annotated

from cyclopts import Parameter

from pairing.cli.flags import OUTPUT, OutputFlags, UserCommand
from pairing.job.check_options import CheckOptions, parse_vary

_DEFAULTS = CheckOptions()


def check(
    *,
    options: Annotated[CheckOptions, Parameter(name="*", group="Check")] = _DEFAULTS,
    output: OutputFlags = OUTPUT,
    command: UserCommand = (),
) -> int:
    """Run an unmodified training script twice and compare: `pairing check -- python train.py`.

    In the command, {run_dir} becomes a fresh folder for each launch, and {port} a free port.
    """
    from pairing.cli import terminal
    from pairing.studies.check import check_determinism
    from pairing.studies.diagnosis import MAX_RERUNS
    from pairing.studies.subjects import Command
    from pairing.worker.command import CommandRunner, check_command

    terminal.configure_logs()
    check_command(command)
    varied = parse_vary(options.vary)
    terminal.announce_launches(options.num_runs + (0 if options.no_diagnose else MAX_RERUNS))
    with terminal.spinner("running the command"):
        journal = check_determinism(
            lambda scratch, logs: Command(CommandRunner(command, scratch), logs, varied),
            options,
            output.out,
            tuple(sys.argv[1:]),
            terminal.log.info,
        )
    return terminal.conclude(journal, output)
