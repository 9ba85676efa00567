"""Keeps a user's arguments on the machine. Any of them may be a secret, and no list of names can tell which."""

import hmac
import re
import shlex
from collections import defaultdict
from collections.abc import Hashable, Sequence
from pathlib import PurePath

TOKEN_VARIABLE = "PAIRING_TOKEN"
PLACEHOLDER = "ARGUMENTS"


def without_arguments(command: Sequence[str]) -> tuple[str, ...]:
    """The program's name, which for Python includes the script's, and a placeholder for all else."""
    names = [PurePath(word).name for word in command[:2]]
    is_script = len(names) == 2 and names[0].startswith("python") and re.fullmatch(r"\w[\w.-]*\.py", names[1])
    kept = names if is_script else names[:1]
    return (*kept, PLACEHOLDER) if len(command) > len(kept) else tuple(kept)


def public_line(command_line: Sequence[str]) -> str:
    """One of Pairing's own, with its flags."""
    cut = command_line.index("--") + 1 if "--" in command_line else len(command_line)
    return shlex.join(["pairing", *command_line[:cut], *without_arguments(command_line[cut:])])


def tag_of(command: Sequence[str], token: str) -> bytes:
    """Tells a coordinator whether two workers have the same arguments. It is keyed, and must never be stored."""
    return hmac.digest(token.encode(), ascii(list(command[1:])).encode(), "sha256")


class CommandLabels:
    """Names a run's commands by their programs. Where arguments differ, it numbers the placeholders."""

    def __init__(self) -> None:
        self._numbers: dict[str, dict[Hashable, int]] = defaultdict(dict)

    def label(self, program: str, arguments: Hashable) -> str:
        """`program` is already without its arguments."""
        numbers = self._numbers[program]
        number = numbers.setdefault(arguments, len(numbers) + 1)
        return f"{program}-{number}" if number > 1 and program.endswith(PLACEHOLDER) else program
