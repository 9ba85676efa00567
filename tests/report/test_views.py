import csv
import json
import subprocess
import zipfile
import zlib
from base64 import b64decode
from itertools import product
from pathlib import Path

import jsonschema
import numpy as np
import pytest
from prometheus_client import CollectorRegistry, generate_latest

from pairing.attribution.attributions import Attribution, IsolatedOperator, Reproducer, Tries
from pairing.attribution.reproducer import files_of
from pairing.cli.main import dispatch
from pairing.compare.tallies import Tally
from pairing.config.job import Job
from pairing.pair.verdict.evidence import Voted
from pairing.probe.keys import Phase
from pairing.report.facts import as_table
from pairing.report.liveness import Liveness
from pairing.report.metrics import RunCollector
from pairing.report.page_data import view_of
from pairing.report.result import result_of
from pairing.report.schema import result_model
from pairing.store.events import Ended, Failed, Health
from pairing.store.state import RunState
from tests.support.events import SUSPECT, handshake, mismatch, replay, step, store
from tests.support.programs import ROOT, program

EVERYWHERE = tuple(Tally(rank, Phase.FORWARD, "mlp", layer, 1, 9, 0.1) for rank, layer in product(range(8), range(80)))


def lit_cells(plots):
    heat = plots["heat"]
    counts = np.frombuffer(zlib.decompress(b64decode(heat["counts"])), "<u4").reshape(
        -1, heat["rows"], plots["buckets"]
    )
    return [(*heat["keys"][key], row - 1, bucket, counts[key, row, bucket]) for key, row, bucket in np.argwhere(counts)]


def test_a_lone_mismatch_and_a_lone_spike_survive_downsampling():
    state, lone = RunState.of(handshake(num_ranks=8, num_layers=80)), (Tally(5, Phase.BACKWARD, "mlp", 63, 1, 1, 0.5),)
    for number in range(20_000):
        state.apply(step(number, 9.0 if number == 77 else 2.0, mismatched=lone if number == 12_345 else ()))
    plots = view_of(state, Liveness(True), Path())["plots"]
    bucket = 12_345 // plots["width"]
    assert lit_cells(plots) == [(5, Phase.BACKWARD, 63, bucket, 1)] and plots["buckets"] <= 256
    assert plots["lines"]["frequency"][bucket] == 1e-3 and plots["lines"]["suspect_loss"][0] == 9


def test_the_reply_and_the_number_of_series_are_bounded_when_everything_is_wrong():
    steps = (step(number * 512, mismatched=EVERYWHERE) for number in range(256))
    state = RunState.of([*handshake(num_ranks=8, num_layers=80), mismatch(0), *replay(0, suspect=[1]), *steps])
    view = view_of(state, Liveness(True), Path())
    assert len(lit_cells(view["plots"])) == 8 * 80 * 256 and len(json.dumps(view)) < 1e6
    assert len(samples(state)) <= 1600


def exposition(state):
    registry = CollectorRegistry()
    registry.register(RunCollector(state, lambda: Liveness(True), 'a "pair"'))
    return generate_latest(registry).decode()


def samples(state):
    return dict(line.rsplit(" ", 1) for line in exposition(state).splitlines() if not line.startswith("#"))


def test_counters_exist_at_zero_before_the_first_mismatch_and_pass_promtool():
    state = RunState.of(handshake(num_ranks=8, num_layers=80))
    before = {name: value for name, value in samples(state).items() if "_total{" in name}
    for event in (mismatch(1), *replay(1, suspect=[1]), step(1, mismatched=EVERYWHERE, noise_to_signal=0.1, drift=2)):
        state.apply(event)
    assert set(before.values()) == {"0.0"} and before.keys() == {name for name in samples(state) if "_total{" in name}
    assert 'pairing_culprit_info{Hostname="flagged",UUID="GPU-flagged-1",hostname="flagged"' in exposition(state)
    assert subprocess.run([program("promtool"), "check", "metrics"], input=exposition(state), text=True).returncode == 0


def test_the_alert_rules_pass_their_cases():
    for check in (["check", "config", "prometheus.yml"], ["test", "rules", "alerts.test.yml"]):
        assert subprocess.run([program("promtool"), *check], cwd=ROOT / "deploy/prometheus").returncode == 0


def test_the_bundle_and_the_csv_hold_the_evidence_and_nothing_private(tmp_path, capsys):
    failed = Failed(failure="workload", role=SUSPECT, detail="exited with status 1", output="PRIVATE TEXT")
    health = Health(role=SUSPECT, rank=1, counters={"ecc_corrected": 12})
    events = [*handshake(Job(tp=2, seed=7)), health, mismatch(1, site="=cmd()"), step(1, mismatched=EVERYWHERE), failed]
    folder = store(tmp_path, events)
    (folder.logs / "suspect.log").write_text("PRIVATE TEXT")
    assert dispatch(["report", str(tmp_path), "--bundle", "--csv"]) == 0

    with zipfile.ZipFile(tmp_path / "bundle.zip") as bundle:
        files = {name: bundle.read(name).decode() for name in bundle.namelist()}
    assert not any("PRIVATE TEXT" in text for text in files.values())
    assert "pairing run --tp 2 --seed 7" in files["reproduce.txt"] and "GPU-good-0" in files["environments.json"]
    assert json.loads(files["health.json"])[0]["counters"] == {"ecc_corrected": 12} and "=cmd()" in files["report.html"]
    tables = {path.stem: list(csv.DictReader(path.read_text().splitlines())) for path in (tmp_path / "csv").iterdir()}
    assert tables["mismatches"][0]["site"] == "'=cmd()" and len(tables["mismatch_totals"]) == 640
    assert (tables["steps"][0]["suspect_loss"], tables["steps"][0]["tensors_mismatched"]) == ("2.0", "640")


def test_status_gives_a_row_for_each_node_and_the_gravest_exit_code(tmp_path, capsys):
    store(tmp_path / "a", [*handshake(host="n1"), step(1), Ended()])
    store(tmp_path / "b", [*handshake(host="n2"), mismatch(1), *replay(1, suspect=[1]), step(1)])
    with store(tmp_path / "c", [*handshake(host="n3"), step(1)]).in_use():
        assert dispatch(["status", *(str(tmp_path / name) for name in "abc")]) == 11
    assert [row.split()[:3] for row in capsys.readouterr().out.splitlines()[1:]] == [
        ["n1", "match", "ended"],
        ["n2", "faulty", "killed"],
        ["n3", "inconclusive", "running"],
    ]


def test_the_shipped_schema_is_that_of_the_result():
    shipped = json.loads((ROOT / "pairing/report/result.schema.json").read_text())
    assert shipped == result_model().model_json_schema(mode="serialization"), (
        "run the command in pairing/report/schema.py"
    )
    result = result_of(
        RunState.of([*handshake(), mismatch(1), *replay(1, suspect=[1]), step(1, mismatched=EVERYWHERE)])
    )
    jsonschema.validate(result, shipped)
    assert not jsonschema.Draft202012Validator(shipped).is_valid(result | {"verdict": "healthy"})


def test_a_table_keeps_names_as_text_and_never_wraps():
    long = "[bold]" + "word " * 100 + ":smile:"
    assert as_table([("a", long), ("日本", "b")]) == [f"a     {long}", "日本  b"]


@pytest.mark.parametrize(
    ("is_real", "flag", "is_packed"),
    [(False, "--bundle", True), (True, "--bundle", False), (True, "--with-inputs", True)],
)
def test_real_inputs_leave_only_when_asked_for_and_a_trace_that_voted_goes_along(tmp_path, is_real, flag, is_packed):
    operator = IsolatedOperator(name="aten.mm.default", rank=1, dtype="float32", shapes=[(2, 2)])
    tries = [
        Tries(role=role, device="GPU", is_own=True, runs=9, counts=[(role is SUSPECT, 9)])
        for role in (SUSPECT, SUSPECT.peer)
    ]
    reproducer = Reproducer(folder="reproducer", has_real_inputs=is_real, runs=100, shapes=[(2, 2)])
    found = Attribution(
        number=1, mismatch=mismatch(1), ranks=[1], stage="done", operator=operator, tries=tries, reproducer=reproducer
    )
    folder = store(tmp_path, [*handshake(), mismatch(1), Voted(against=SUSPECT), found, step(1)])
    for name, content in (files_of("{}", b"WEIGHTS", b"WEIGHTS")).items():
        folder.write(f"reproducer/{name}", content)
    folder.trace_file.write_bytes(b"trace")
    assert dispatch(["report", str(tmp_path), flag]) == 0

    with zipfile.ZipFile(tmp_path / "bundle.zip") as bundle:
        files = {name: bundle.read(name).decode() for name in bundle.namelist()}
    assert ("WEIGHTS" in files.values(), "REAL" in files["README.txt"]) == (is_packed, is_real)
    assert "reproducer/repro.py" in files and ("LEFT OUT" in files["README.txt"]) != is_packed
    assert files["vote.trace"] == "trace" and files["reproduce.txt"].count("--trace vote.trace") == 2
