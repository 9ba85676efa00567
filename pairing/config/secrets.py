"""Keeps the secrets in a user's command line out of what is stored."""

import os
import re
from collections.abc import Sequence

TOKEN_VARIABLE = "PAIRING_TOKEN"
_SECRET_NAME = r"(?:^|(?<=[-_\s]))(?:token|secret|password|passwd|api[-_]?key|access[-_]?key)"
_SHORTEST = 8
_HIDDEN = "REDACTED"


def redact(words: Sequence[str]) -> tuple[str, ...]:
    """Hides what follows a flag such as --hf-token, and the values of variables such as HF_TOKEN."""
    secrets = (value for name, value in os.environ.items() if re.search(f"{_SECRET_NAME}$", name, re.I))
    values = [value for value in secrets if len(value) >= _SHORTEST]
    redacted: list[str] = []
    for word in words:
        before = redacted[-1] if redacted else ""
        follows_flag = before != "--http-token" and re.search(f"^-.*{_SECRET_NAME}$", before, re.I)  # Ours takes none.
        word = re.sub(rf"({_SECRET_NAME}[= ])\S+", rf"\1{_HIDDEN}", word, flags=re.I)
        for value in values:
            word = word.replace(value, _HIDDEN)
        redacted.append(_HIDDEN if follows_flag else word)
    return tuple(redacted)
