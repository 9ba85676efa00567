"""What a release has stored must keep opening. Each folder here was written by a release, and is never rewritten."""

import json
import shutil
import sys
import zipfile
from pathlib import Path

import jsonschema
import pytest
from safetensors.torch import load_file

from pairing.builtin.checkpoint import Checkpoints
from pairing.compare.alignment import align
from pairing.compare.streams import read_streams
from pairing.compare.trace import open_trace
from pairing.report.result import result_json
from pairing.store.events import Checkpointed
from pairing.store.folder import RunFolder
from pairing.store.state import RunState
from tests.support.commands import pairing
from tests.support.programs import ROOT
from tests.support.training import trainer_for

SCHEMA = json.loads((ROOT / "pairing/report/result.schema.json").read_text())


@pytest.fixture(params=["format-1", "release-484982f"], autouse=True)
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / request.param, tmp_path / "stored"))
    return request.param


def holds(now, then):
    """A later release may add fields, at any depth."""
    if isinstance(then, dict) and isinstance(now, dict):
        return all(name in now and holds(now[name], value) for name, value in then.items())
    if isinstance(then, list) and isinstance(now, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == then


def test_a_run_folder_gives_its_result_again():
    then, now = json.loads(Path("run/result.json").read_text()), pairing("status", "run", "--json")
    assert now.code == 11 and holds(json.loads(now.stdout), then)
    assert pairing("report", "run", "--bundle").code == 0 and Path("run/bundle.zip").exists()


def test_a_checkpoint_is_restored():
    state = RunState.of(RunFolder(Path("run")).events())
    trainer, saved = trainer_for(state.job), state.last(Checkpointed)
    Checkpoints(Path("run/checkpoints"), "suspect-rank0", trainer, None).restore(
        saved.step, saved.digests["suspect"][0]
    )
    on_disk = load_file("run/checkpoints/suspect-rank0-step2.safetensors")
    assert all(tensor.equal(on_disk[name]) for name, tensor in trainer.state().items())


def assert_verifies_on_any_cpu(run, trace):
    """Another processor or torch may round otherwise, but every probe must find its partner, and the data agree."""
    recorded, here = (side["environment"] for side in run.result["workers"].values())
    others = [name for name in recorded if here[name] != recorded[name]]
    (stream,) = open_trace(Path(trace)).streams.values()
    assert (run.result["steps"], run.result["compared"]["tensors"]) == (3, len(list(stream)))
    assert not any(each.desynchronized for each in run.events("mismatch"))
    if run.code:
        assert others and run.code in (10, 12) and all(name in run.result["reason"] for name in others)


@pytest.mark.slow
def test_a_trace_is_verified_to_its_end():
    run = pairing("verify", "--trace", "job.trace", out=Path("verified"))
    assert_verifies_on_any_cpu(run, "job.trace")
    assert [row["mismatched"]["tensors"] for row in run.result["sites"] if row["phase"] in ("init", "input")] == [0] * 5


def test_a_trace_gives_back_every_digest_on_any_cpu():
    """Read without Pairing, the first digest of each line is changed, and just those probes then differ."""
    Path("changed").mkdir()
    lines = [json.loads(line) for line in zipfile.ZipFile("job.trace").read("0-0.jsonl").splitlines()]
    runs = [line for line in lines if "digests" in line]
    digests = [int(each, 16) for line in runs for each in line["digests"]]
    for line in runs:
        line["digests"][0] = "0"
    Path("changed/0-0.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    (stream,), (changed,) = open_trace(Path("job.trace")).streams.values(), read_streams(Path("changed")).values()
    assert [probe.digest for probe in stream] == digests
    differing = [(pair.probe.key.step, pair.ordinal) for pair in align(stream, changed) if pair.differs]
    assert differing == [(line["step"], line["ordinal"]) for line in runs] != []


# What each folder's own events show to be wrong.
CORRECTED = {
    "script-input": {"verdict": "diverged", "culprit": None},
    "reduced": {"culprit": {"role": "suspect", "host": "vm", "rank": None, "device": None, "identity": None}},
}


def test_every_kind_of_run_keeps_its_result_and_its_warnings():
    folders = sorted(Path("runs").iterdir())
    assert len(folders) == 9
    for folder in folders:
        then = json.loads((folder / "result.json").read_text()) | CORRECTED.get(folder.name, {})
        now = json.loads(result_json(RunState.of(RunFolder(folder).events())))
        jsonschema.validate(now, SCHEMA)
        for node in [then, *then.get("nodes", ()), *now.get("nodes", ())]:  # A later release may word them better.
            del node["reason"]
        assert holds(now, {"warnings": []} | then), folder


@pytest.mark.slow
def test_a_scripts_trace_matches_even_if_it_names_no_packages_and_no_machine(stored):
    run = pairing("verify", "--trace", "script.trace", "--", sys.executable, "train.py", out=Path("verified"))
    assert_verifies_on_any_cpu(run, "script.trace")
    if stored == "format-1":
        recorded, here = (side["environment"] for side in run.result["workers"].values())
        assert "numpy" in here.keys() - recorded.keys() and "numpy" not in run.stdout and not run.result["warnings"]
