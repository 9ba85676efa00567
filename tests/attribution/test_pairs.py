from collections import defaultdict

import pytest
import torch

from pairing.builtin.trainer import Trainer
from pairing.probe.collectives import Group
from pairing.probe.keys import Probe
from tests.support.memory import run_job, this_rank


@pytest.mark.parametrize("mode", ["param-sync", "drift"])
def test_a_faulty_reference_is_stopped_before_its_update(tmp_path, mode):
    run = run_job(tmp_path, "site=head,step=2,role=reference,bit=30", mode=mode, steps=4)
    assert (run.code, run.result["culprit"]["role"], run.result["steps"]) == (11, "reference", 1)
    assert "does not accuse the suspect" in run.result["reason"] and len(run.digests) == 1


@pytest.mark.parametrize("mode", ["lockstep", "param-sync", "drift"])
def test_a_persistent_fault_on_the_reference_never_accuses_the_suspect(tmp_path, mode):
    faults = [f"site=layers.{n}.mlp,rank={n},role=reference,persistent=true,bit=21" for n in (0, 1)]
    run = run_job(tmp_path, *faults, tp=2, mode=mode, max_replays=2, steps=4)
    assert (run.code, run.result["culprit"]) == (10, None) and "both repeat" in run.result["reason"]
    assert len(run.events("replayed")) == (2 if mode == "drift" else 4)


def test_many_replays_take_one_line_of_evidence(tmp_path):
    run = run_job(tmp_path, "site=head,step=1..3", steps=3)
    assert run.stdout.count("replay: ") == 1 and "(the first of 3 such replays)" in run.stdout


def test_nobody_is_accused_when_neither_side_repeats_and_fail_fast_stops_there(tmp_path):
    faults = [f"site=head,step=2..4,probability=1,role={role}" for role in ("reference", "suspect")]
    run = run_job(tmp_path, *faults, fail_fast=True, steps=4)
    assert (run.code, run.result["steps"]) == (10, 1) and "not deterministic" in run.result["reason"]


def break_once(monkeypatch, role, how):
    """One side goes wrong once, in a way that Pairing's injector knows nothing of."""
    attempts = defaultdict(list)

    def is_due(kind, steps, *, on_last_rank=True):
        is_on_rank = (this_rank.number == max(number for _, number in attempts)) == on_last_rank if attempts else False
        return (how, this_rank.role) == (kind, role) and attempts[role, this_rank.number] == steps and is_on_rank

    def flip(tensor, position=5):
        bits = tensor.detach().view(-1).view(torch.int16 if tensor.element_size() == 2 else torch.int32)
        bits[position] ^= 1 << 8 * tensor.element_size() - 1

    def compute(trainer, step, tap, compute=Trainer.compute):
        attempts[this_rank.role, this_rank.number].append(step)
        if is_due("weight", [1, 2]) or is_due("first weight", [1]):
            flip(trainer.model.weights["layers.0.mlp.up.weight"])
        return compute(trainer, step, tap)

    def all_gather(group, shard, all_gather=Group.all_gather):
        if (gathered := all_gather(group, shard)).numel() > 100_000 and is_due("all-gather", [1]):
            flip(gathered, 40_000)
        return gathered

    def reduce_scatter(group, partial, reduce_scatter=Group.reduce_scatter):
        if partial.numel() > 100_000 and is_due("bucket", [1, 2], on_last_rank=False):
            flip(partial, -5)  # In the last rank's share.
        return reduce_scatter(group, partial)

    def probe(kind, fields):
        if kind is not Probe:
            return kind(*fields)
        key, ordinal, elements, signature, digest, context = fields
        is_wrong = is_due(f"{key.phase} {key.site} {key.occurrence} digest", [1, 2])
        return Probe(key, ordinal, elements, signature, digest ^ is_wrong, context)

    monkeypatch.setattr(Trainer, "compute", compute)
    monkeypatch.setattr(Group, "all_gather", all_gather)
    monkeypatch.setattr(Group, "reduce_scatter", reduce_scatter)
    monkeypatch.setattr("pairing.probe.prober.new_tuple", probe)


@pytest.mark.parametrize(
    ("role", "how", "job", "evidence", "rank"),
    [
        ("suspect", "weight", {"tp": 2}, "memory", 1),
        ("reference", "first weight", {"dtype": "bfloat16", "mode": "drift"}, "memory", 0),
        ("suspect", "all-gather", {"dp": 2, "mode": "param-sync"}, "memory", None),
        ("suspect", "bucket", {"dp": 2}, "replay", None),
        ("reference", "forward layers.1.mlp 0 digest", {}, "replay", 0),
        ("reference", "update head.weight 1 digest", {"steps": 2}, "memory", 0),
    ],
)
def test_the_broken_side_is_convicted_and_no_more_is_named_than_is_known(
    tmp_path, monkeypatch, role, how, job, evidence, rank
):
    break_once(monkeypatch, role, how)
    run = run_job(tmp_path, **{"steps": 3} | job)
    assert (run.code, run.result["attribution"]["evidence"]) == (11, [evidence]), run.stdout
    culprit = run.result["culprit"]
    assert (culprit["role"], culprit["rank"], bool(culprit["device"])) == (role, rank, rank is not None)
    assert "seen once" in run.stdout.splitlines()[0]
