"""The `assert_deterministic` fixture. pytest loads this in every suite, so it imports nothing until used."""

from collections.abc import Callable, Sequence
from typing import Any

import pytest


@pytest.fixture
def assert_deterministic() -> Callable[..., None]:
    """Checks a function or a command as `pairing.api.check` does, and fails with the first divergence."""

    def run(subject: Callable[[], object] | Sequence[str], **options: Any) -> None:
        __tracebackhide__ = True
        from pairing.api import check

        if not (checked := check(subject, **options)):
            pytest.fail(checked.summary)

    return run
