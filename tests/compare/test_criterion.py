import pytest

from pairing.compare.criterion import CRITERIA, Criterion
from pairing.config.comparison import Mode
from tests.support.memory import run_job


class UpTo(Criterion):
    def __init__(self, severity):
        self.severity = severity

    def counts(self, pair, severity=None):
        return pair.differs and severity is not None and severity > self.severity

    def counts_in_sum(self, ours, theirs):
        return False


@pytest.mark.parametrize(("factor", "counted"), [(1.001, 0), (3, 1)])
def test_the_criterion_alone_decides_whether_a_difference_counts(tmp_path, monkeypatch, factor, counted):
    monkeypatch.setitem(CRITERIA, Mode.LOCKSTEP, UpTo(0.01))
    run = run_job(tmp_path, f"site=layers.1.mlp,phase=forward,step=2,kind=scale,factor={factor},rate=1", steps=3)
    assert run.result["mismatched"]["tensors"] == counted
    assert (run.result["verdict"] == "match") == (not counted)
