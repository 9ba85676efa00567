import json
import sys

import pytest

from pairing.process import Child, rank_environment
from tests.support.programs import SCRIPTS


@pytest.mark.parametrize(
    ("how", "rank", "said", "num_tracebacks"),
    [("raises", 0, "illegal memory access", 1), ("disconnects", 1, "gloo", 0)],
)
def test_a_rank_that_only_loses_its_peer_prints_no_traceback(tmp_path, monkeypatch, how, rank, said, num_tracebacks):
    monkeypatch.chdir(tmp_path)
    command = [sys.executable, str(SCRIPTS / "failing_rank.py"), how]
    with (tmp_path / "log").open("wb") as log, Child(command, rank_environment(1), log) as launcher:
        launcher.wait(200)
    output = (tmp_path / "log").read_text()
    named = json.loads(next(line for line in output.splitlines() if line.startswith("{")))
    assert (named["rank"], output.count("Traceback")) == (rank, num_tracebacks) and said in named["detail"], output
