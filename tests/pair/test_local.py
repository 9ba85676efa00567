import os

import pytest

from pairing.config.job import Job
from pairing.pair.local import devices_of
from pairing.probe.keys import Role


@pytest.mark.parametrize("visible", ["0,1", "3,5,6", "0,1,2,3,4,5,6,7"])
def test_no_rank_shares_its_peers_gpu_and_small_jobs_share_none(monkeypatch, visible):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    ours, theirs = (devices_of(role, Job())[0]["CUDA_VISIBLE_DEVICES"].split(",") for role in Role)
    half = len(ours) // 2
    assert sorted(ours) == sorted(theirs) == visible.split(",") and not set(ours[:half]) & set(theirs[:half])
    assert all(one != other for one, other in zip(ours, theirs, strict=True))


@pytest.mark.parametrize(
    ("job", "cores"),
    [
        ({"tp": 2}, [[1, 2], [4, 5]]),
        ({"tp": 2, "threads": 2}, [[], []]),
        ({"dp": 0}, [[], []]),
        ({"device": "xla"}, [[], []]),
    ],
)
def test_each_side_gets_its_own_cores_where_there_are_enough(monkeypatch, job, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {1, 2, 4, 5, 7})
    assert [devices_of(role, Job(**{"device": "cpu"} | job))[1] for role in Role] == cores
