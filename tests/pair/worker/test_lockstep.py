import json
import random

import pytest
from safetensors.numpy import load_file

from pairing.builtin.architecture import PRESETS
from pairing.builtin.preflight import sites
from pairing.compare.alignment import Pair
from pairing.store.kinds import RunKind
from tests.support.commands import QUICK, inject
from tests.support.memory import run_job, this_rank

GRID = {"tp": 2, "dp": 2, "steps": 4, "micro_batches": 2}


@pytest.fixture(scope="module", params=["float32", "bfloat16"])
def baseline(request, tmp_path_factory):
    job = GRID | {"dtype": request.param}
    return job, run_job(tmp_path_factory.mktemp("train"), kind=RunKind.TRAIN, **job)


def test_a_healthy_pair_matches_and_watching_changes_no_bit(baseline, tmp_path):
    job, alone = baseline
    run = run_job(tmp_path, **job)
    assert (run.code, run.result["verdict"], alone.code, alone.result["verdict"]) == (0, "match", 0, None)
    assert run.digests == alone.digests != {None}
    for side in run.result["workers"].values():
        assert side["losses"] == alone.result["workers"]["reference"]["losses"]
    # For each rank: 39 parameters at the start; then for each step 30 probes a micro-batch and 5 a parameter.
    assert run.result["compared"]["tensors"] == 4 * (39 + 4 * (2 * 30 + 5 * 39))


def test_each_fault_shows_at_its_own_probe_and_nowhere_else(baseline, tmp_path):
    job, alone = baseline
    rng, planted, specs = random.Random(job["dtype"]), {}, []
    places = list(sites(PRESETS["tiny"]))
    for phase, site in [*places, *(place for place in places * 2 if place[0] in ("input", "forward", "backward"))]:
        micro_batch = rng.randrange(2) if phase in ("input", "forward", "backward") else 0
        occurrence = rng.randrange(3) if phase == "update" else 0
        key = (0 if phase == "init" else rng.randint(1, 4), rng.randrange(4), phase, site, micro_batch, occurrence)
        if key not in planted:
            planted[key] = 1 if site == "loss" else rng.randint(1, 5)
            kind = "bitflip" if phase == "input" else rng.choice(["bitflip", "bitflip", "nan", "inf"])
            where = "step={},rank={},phase={},site={},micro_batch={},occurrence={}".format(*key)
            specs.append(f"{where},kind={kind},elements={planted[key]}")

    run = run_job(tmp_path, *specs, window_mib=1, **job)
    found = {
        (each.step, each.rank, each.phase, each.site, each.micro_batch, each.occurrence): each.difference.elements
        for each in run.events("mismatch")
    }
    assert found == planted
    assert run.result["mismatched"] == {"tensors": len(planted), "elements": sum(planted.values())}
    assert run.digests == alone.digests
    assert run.result["compared"]["tensors"] == 4 * (39 + 4 * (2 * 30 + 5 * 39))


def test_one_flipped_bit_is_placed_counted_and_blamed(tmp_path):
    spec = "site=layers.1.mlp,phase=forward,step=3,rank=1,kind=bitflip,bit=0,elements=1"
    run = run_job(tmp_path, spec, tp=2, steps=4)
    assert (run.code, run.first) == (11, (3, 1, "forward", "layers.1.mlp"))
    assert run.result["mismatched"] == {"tensors": 1, "elements": 1} and run.result["injected"]
    assert [run.result["culprit"][name] for name in ("role", "rank")] == ["suspect", 1]
    headline = run.stdout.splitlines()[0]
    assert run.result["culprit"]["host"] in headline and "injected" in headline
    (row,) = [row for row in run.result["sites"] if row["frequency"]]
    assert row["frequency"] == 1 / (4 * 2 * 4 * 16 * 2 * 128) and 2**-24 <= row["severity"] <= 2**-23
    (sample,) = map(load_file, (tmp_path / "samples").iterdir())
    assert (sample["reference_bits"] ^ sample["suspect_bits"]).tolist() == [1]


def test_a_suspect_that_hides_its_mismatches_is_caught_by_the_checksum(tmp_path, monkeypatch):
    monkeypatch.setattr(
        Pair, "differs", property(lambda pair: this_rank.role == "reference" and pair.reference != pair.suspect)
    )
    run = run_job(tmp_path, "site=head,step=2,bit=22", steps=2)
    assert (run.code, run.first) == (10, (2, 0, "forward", "(roll-up digest)")) and run.result["mismatched"][
        "tensors"
    ] == 2


def test_a_suspect_that_is_wrong_everywhere_finishes_though_tensors_outgrow_a_message(command_here, tmp_path):
    config = PRESETS["tiny"].to_config() | {"vocab_size": 10_000, "num_hidden_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    job = (*QUICK, "--model", tmp_path, "--init", "random", "--steps", "3", "--window-mib", "2")
    everywhere = inject("site=*,phase=*", *(f"site=*,phase=update,occurrence={n}" for n in (1, 2)))
    run = command_here("run", *job, *everywhere)
    assert run.result["mismatched"]["tensors"] == run.result["compared"]["tensors"]
    assert run.result["steps"] == 3 and len(run.digests) == 1
