"""The `pairing diff` command for two sides whose bits differ, and whose environments do too."""

import shlex

from pairing.config.secrets import without_arguments
from pairing.probe.keys import Role, WorkloadKind
from pairing.store.handshake import Differences
from pairing.store.state import RunState

_VARIABLE_FOR = {"threads": "OMP_NUM_THREADS"}
_IS_NO_VARIABLE = ("CUDA", "NCCL")


def advice_to_diff(state: RunState, differences: Differences) -> str:
    """A script's arguments are not stored, so a placeholder stands for them."""
    lines = (_line_of(state, role, differences) for role in Role)
    whose = "" if state.workload_kind is WorkloadKind.SCRIPT else " in a script of yours"
    advice = f"to tell rounding from a bug{whose}, run {shlex.join(['pairing', 'diff', *lines])}"
    is_on_two_hosts = len({state.hosts(role) for role in Role}) > 1
    return advice + (", or on two hosts pairing coordinator --mode diff" if is_on_two_hosts else "")


def _line_of(state: RunState, role: Role, differences: Differences) -> str:
    values = {_VARIABLE_FOR.get(name, name): both[role is Role.SUSPECT] for name, both in differences.items()}
    variables = [
        f"{name}={shlex.quote(value)}"
        for name, value in values.items()
        if name.isupper() and name.isidentifier() and name not in _IS_NO_VARIABLE and value != "unset"
    ]
    program = _command_of(state, role)
    if "torch" in values:
        program = f"VENV_OF_TORCH_{values['torch'].partition('+')[0]}/bin/{program}"
    return " ".join([*variables, program])


def _command_of(state: RunState, role: Role) -> str:
    line, ranks = state.started.command_line, state.handshake.ranks[role].values()
    given = shlex.join(without_arguments(line[line.index("--") + 1 :])) if "--" in line else ""
    return next(filter(None, (each.environment.get("command") for each in ranks)), given or "python train.py")
