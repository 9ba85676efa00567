import os

import pytest

from pairing.patching import with_item


@pytest.mark.parametrize("before", [None, "", "old"])
def test_one_variable_is_changed_and_no_other_is_ever_unset(monkeypatch, before):
    monkeypatch.setenv("CHANGED", before) if before is not None else monkeypatch.delenv("CHANGED", raising=False)
    unset, unsetenv = [], os.unsetenv
    monkeypatch.setattr(os, "unsetenv", lambda name: (unset.append(name), unsetenv(name)))
    with pytest.raises(RuntimeError, match="new"), with_item(os.environ, "CHANGED", "new"):
        raise RuntimeError(os.environ["CHANGED"])
    assert os.environ.get("CHANGED") == before and set(unset) <= {b"CHANGED"}
