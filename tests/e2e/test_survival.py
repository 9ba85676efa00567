import signal

import pytest

from pairing.results.state import RunState
from pairing.results.store import RunFolder
from pairing.results.verdict import judge
from tests.support.commands import QUICK

ENDLESS = (*QUICK, "--duration", "10m", "--reconnect", "2s")


@pytest.mark.parametrize(
    ("victim", "said"),
    [("rank", "suspect (rank 1 on"), ("suspect", "was lost"), ("coordinator", "coordinator was killed")],
)
def test_a_kill_ends_everyone_and_never_passes(cluster, victim, said):
    cluster.pair(*ENDLESS, "--tp", "2")
    (cluster.ranks("suspect")[1] if victim == "rank" else cluster.processes[victim]).kill()
    cluster.assert_all_end()
    judgement = judge(RunState.of(RunFolder(cluster.out).events()))
    assert judgement.verdict == "inconclusive" and said in judgement.reason
    assert cluster.finish("reference").code == 13


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_is_a_clean_stop_with_a_result(cluster, number):
    cluster.start("run", "run", *ENDLESS, "--out", cluster.out)
    cluster.wait_for_step(2)
    cluster.processes["run"].send_signal(number)
    cluster.assert_all_end()
    run = cluster.finish("run")
    assert run.code == 13 and number.name in run.result["reason"] and "Traceback" not in run.stderr


def test_memory_stays_flat_while_one_side_lags(cluster):
    cluster.pair(*ENDLESS, "--seed", "1")
    cluster.ranks("suspect")[0].nice(19)
    watched = [cluster.processes["coordinator"], *cluster.ranks("reference"), *cluster.ranks("suspect")]
    cluster.wait_for_step(30)
    before = [process.memory_info().rss for process in watched]
    cluster.wait_for_step(130)
    # A step's probes hold 17 MB, so keeping even a fiftieth of them would show.
    assert all(process.memory_info().rss - rss < 30e6 for process, rss in zip(watched, before, strict=True))
