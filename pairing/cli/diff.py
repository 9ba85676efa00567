"""`pairing diff`"""

import os
import re
import shlex
import shutil
from functools import partial
from itertools import takewhile
from typing import Annotated

from cyclopts import Parameter, validators

from pairing.cli.flags import GROUPS, OUTPUT, OutputFlags
from pairing.config.comparison import Comparison, Mode
from pairing.config.network import PageOptions, ServerOptions
from pairing.errors import UsageError
from pairing.probe.keys import Role
from pairing.store.events import Started
from pairing.store.kinds import RunKind

_PAGE = PageOptions()
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_SHELL_OPERATORS = {"&&", "||", "|", ";", "&", ">", ">>", "<", "2>&1"}


def diff(
    reference: str,
    suspect: str,
    /,
    *,
    steps: Annotated[int | None, Parameter(validator=validators.Number(gte=1))] = None,
    page: Annotated[PageOptions, Parameter(name="*", group=GROUPS["Coordinator"])] = _PAGE,
    output: OutputFlags = OUTPUT,
) -> int:
    """Tell rounding from a bug, where the bits are meant to differ: `pairing diff 'python a.py' 'python b.py'`.

    Args:
        reference: The command that you trust, in quotes. It may begin with VARIABLE=value.
        suspect: The changed command. It takes over the reference's weights, inputs and each layer's output.
        steps: Optimizer steps to compare. By default up to 3. An unclear site gets up to four times as many.
    """
    from pairing.cli import terminal
    from pairing.pair.local import LocalWorker, local_coordinator, running_workers

    terminal.configure_logs()
    workers = []
    for role, line in zip(Role, (reference, suspect), strict=True):
        variables, command = _split(role, line)
        workers.append(LocalWorker(role, ["--role", role, "--", *command], variables, [], role))
    # The commands are left out, since any of their arguments may be a secret.
    started = Started(job=Comparison(mode=Mode.DIFF, steps=steps), kind=RunKind.DIFF, command_line=("diff",))
    coordinator = local_coordinator(started, ServerOptions(**page.model_dump()), output.out)
    journal = coordinator.run(partial(running_workers, coordinator.token, workers), terminal.progress)
    return terminal.conclude(journal, output)


def _split(role: Role, line: str) -> tuple[dict[str, str], list[str]]:
    """Its variables, and its words."""
    try:
        words = shlex.split(line)
    except ValueError as error:
        raise UsageError(f"the {role}'s command cannot be split into words: {str(error).lower()}") from error
    assignments = list(takewhile(_ASSIGNMENT.match, words))
    variables, command = dict(each.split("=", 1) for each in assignments), words[len(assignments) :]
    if not command:
        raise UsageError(f"the {role}'s command is empty; give two, as in: pairing diff 'python a.py' 'python b.py'")
    if operator := next(filter(_SHELL_OPERATORS.__contains__, command), None):
        raise UsageError(f'the {role}\'s command has {operator}, which takes a shell; write it as sh -c "…"')
    command[0] = os.path.expanduser(command[0])
    if not shutil.which(command[0], path=variables.get("PATH")):
        raise UsageError(f"{command[0]}: no such program, or it is not executable")
    return variables, command
