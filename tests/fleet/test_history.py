import csv
import json
import os
import shutil

import pytest

from pairing.cli.main import dispatch
from pairing.config.job import Job
from pairing.errors import UsageError
from pairing.hardware.inventory import Device
from pairing.probe.keys import Role
from pairing.report.result import result_json
from pairing.store.events import Ended, Started
from pairing.store.folder import RunFolder
from pairing.store.state import RunState
from tests.support.commands import pairing
from tests.support.events import attempts, changed, handshake, mismatch, step
from tests.support.programs import ROOT
from tests.support.sweeps import Swept, convicting

DAY = 86400
FAULT = [step(1), mismatch(2), *attempts(2, "aa", "ba"), step(2, mismatched=[(1, "forward", "mlp", 1, 1, 1)])]


def store(path, day, events, job=None):
    folder, (started, *rest) = RunFolder.create(path), events
    for event in (started.model_copy(update={"time": day * DAY, "job": job or started.job}), *rest):
        folder.append(event)


def on(host, **device):
    return changed(handshake(host=host), Role.SUSPECT, 1, device=Device(kind="cuda", id="GPU-x", **device))


@pytest.fixture
def history(tmp_path, capsys):
    def run(*flags, path=tmp_path):
        assert dispatch(["history", str(path), *flags]) == 0
        return capsys.readouterr().out

    return run


def by_name(history, **where):
    return {each["device"]: each for each in json.loads(history("--json", **where))["devices"]}


def test_a_gpu_keeps_its_conviction_across_hosts_and_later_matches_and_drills_do_not_count(tmp_path, history):
    store(tmp_path / "a/1", 1, [*on("n1"), *FAULT, Ended()])
    store(tmp_path / "b/2", 2, [*on("=n2", serial="S1"), step(1), step(2), step(3), Ended()])
    store(tmp_path / "drill", 3, [*on("n1"), *FAULT, Ended()], Job(tp=2, inject=["site=x"]))
    shutil.copytree(tmp_path / "a/1", tmp_path / "copy")
    gpu, *others = by_name(history).values()
    assert (gpu["device"], gpu["uuid"], gpu["standing"], gpu["hosts"]) == (
        "S1",
        "GPU-x",
        "faulty, seen once",
        ["n1", "=n2"],
    )
    assert [(each["date"][:10], each["verdict"], each["error_rate"]) for each in gpu["runs"]] == [
        ("1970-01-02", "faulty", 0.5),
        ("1970-01-03", "match", 0),
    ]
    assert gpu["compared"] == {"steps": 5} and not any(each["verdict"] == "faulty" for each in others)
    assert [row["host"] for row in csv.DictReader(history("--csv").splitlines()) if row["device"] == "S1"] == [
        "n1",
        "'=n2",
    ]
    assert history().splitlines()[1].split()[:4] == ["S1", "faulty,", "seen", "once"]

    store(tmp_path / "again", 4, [*on("n3"), *FAULT, Ended()])
    assert by_name(history)["S1"]["standing"] == "faulty"


def test_a_fault_that_only_a_host_is_known_for_convicts_none_of_its_gpus(tmp_path, history):
    store(
        tmp_path / "run", 1, [*handshake(), mismatch(1, rank=0), mismatch(1), *attempts(1, "aa", "ba", (0, 1)), step(1)]
    )
    assert {each["verdict"] for name, each in by_name(history).items() if "flagged" in name} == {"on-faulty-host"}


@pytest.mark.parametrize(
    ("events", "verdict"),
    [([step(1)], "match"), (FAULT, "faulty"), ([step(1), mismatch(2), *attempts(2, "ba", "aa"), FAULT[-1]], "faulty")],
)
def test_a_device_that_was_both_sides_of_a_pair_counts_once(tmp_path, history, events, verdict):
    same = changed(handshake(), host="n1", device=Device(kind="cuda", id="GPU-x"))
    store(tmp_path / "1", 1, [*same, *events, Ended()], Job(steps=1))
    assert [each["verdict"] for each in by_name(history)["GPU-x"]["runs"]] == [verdict]


def test_a_sweep_counts_once_with_its_pairings(tmp_path, history):
    (swept := Swept({"a": "oxx", "b": "ooo", "c": "ooo"})).pair(convicting("a", steady_in=2))
    store(tmp_path / "sweep", 1, swept.events)
    store(tmp_path / "sweep/pairings/1", 2, [*handshake(), *FAULT])
    found = {name: (each["verdict"], each["runs"][0]["wrong"]) for name, each in by_name(history).items()}
    assert found == {"GPU-a": ("faulty", 2), "GPU-b": ("match", 0), "GPU-c": ("match", 0)}


@pytest.mark.parametrize("content", [b"", b"\xff\n", b"{}\n", None, "a node that it has not"])
def test_a_damaged_folder_is_named_and_the_rest_is_read(tmp_path, history, content):
    store(tmp_path / "whole", 1, [*handshake(), step(1), Ended()])
    (broken := tmp_path / "broken/logs").mkdir(parents=True)
    if isinstance(content, str):
        content = (
            Started(job=Job(), kind="sweep", nodes=["a"]).model_dump_json() + '\n{"event":"node-ended","node":5}\n'
        ).encode()
    (broken.parent / ("result.json" if content is None else "events.jsonl")).write_bytes(content or b"")
    found = json.loads(history("--json"))
    assert len(found["devices"]) == 4 and [str(broken.parent) in each for each in found["damaged"]] == [True]


def without_lines(unwanted):
    def damage(file):
        file.write_text("".join(line for line in file.read_text().splitlines(True) if unwanted not in line))

    return damage


def cut_before_its_fault(file):
    file.with_name("result.json").write_text(result_json(RunState.of(RunFolder(file.parent).events())))
    file.write_text(file.read_text().partition('{"event":"mismatch"')[0])


@pytest.mark.parametrize(
    "damage",
    [
        lambda file: os.truncate(file, 1 << 30),
        lambda file: (file.unlink(), os.mkfifo(file)),
        lambda file: (file.unlink(), file.symlink_to("/dev/zero")),
        lambda file: file.write_text(file.read_text().replace('"time":86400.0', '"time":1e300')),
        lambda file: file.write_text(file.read_text() + "[" * 100_000 + "\n"),
        without_lines('"joined"'),
        cut_before_its_fault,
    ],
    ids=["an endless line", "a FIFO", "a device", "an absurd time", "deep nesting", "no handshake", "no end"],
)
def test_a_folder_that_cannot_be_read_whole_is_named_and_left_out(tmp_path, history, damage):
    store(tmp_path / "whole", 2, [*on("n1"), step(1), Ended()])
    store(tmp_path / "broken", 1, [*on("n1"), *FAULT, Ended()])
    damage(tmp_path / "broken/events.jsonl")
    found = json.loads(history("--json"))
    assert [str(tmp_path / "broken") in each for each in found["damaged"]] == [True]
    assert {len(each["runs"]) for each in found["devices"]} == {1} and history()


def test_a_linked_folder_is_followed_once_and_a_dead_link_or_too_deep_a_folder_is_named(tmp_path, history):
    store(tmp_path / "elsewhere/run", 1, [*on("n1"), *FAULT, Ended()])
    (root := tmp_path / "root").joinpath(*"d" * 120).mkdir(parents=True)
    for name, target in {"link": "../elsewhere", "again": "../elsewhere/run", "loop": ".", "dead": "../gone"}.items():
        (root / name).symlink_to(target)
    found = json.loads(history("--json", path=root))
    assert [each["verdict"] for each in found["devices"][0]["runs"]] == ["faulty"]
    assert [each.rpartition(": ")[2] for each in found["damaged"]] == [
        "it is over 100 folders deep",
        "No such file or directory",
    ]


def test_folders_that_several_processes_read_give_the_same_history(tmp_path):
    for day in range(250):
        store(tmp_path / str(day), day, [*on("n1"), *(FAULT if day == 200 else [step(1)]), Ended()], Job(steps=1))
    (tmp_path / "7/events.jsonl").write_text("x\n")
    found = json.loads(pairing("history", tmp_path, "--json").stdout)
    gravest = found["devices"][0]
    assert (gravest["device"], len(gravest["runs"]), len(found["damaged"])) == ("GPU-x", 249, 1)
    assert [each["verdict"] for each in gravest["runs"]].count("faulty") == 1


def test_released_folders_are_read_and_a_cpu_goes_by_its_host(history):
    found = json.loads(history("--json", path=ROOT / "tests/stored/format-1"))
    assert found["devices"] and not found["damaged"] and found["drills"]
    assert all(each["kind"] == "cpu" and each["hosts"] == [each["device"]] for each in found["devices"])


def test_a_released_conviction_stands(history):
    (device,) = by_name(history, path=ROOT / "tests/stored/release-484982f/runs/script-cold").values()
    assert device["verdict"] == "faulty"


def test_a_note_stands_in_its_devices_record_and_clears_nothing(tmp_path, history):
    store(tmp_path / "2026/a", 1, [*on("node-1", serial="S1"), *FAULT, Ended()])
    history("--note", "gpu-X", "=card replaced\x1b", path=tmp_path / "2026")
    with (tmp_path / "2026/pairing-notes.jsonl").open("a") as file:
        file.write("typed by hand")
    history("--note", "S1", "back in service")
    found = json.loads(history("--json"))
    (device,) = (each for each in found["devices"] if each["notes"])
    assert (device["device"], device["verdict"]) == ("S1", "faulty") and "line 3 is no note" in found["damaged"][0]
    assert [each["text"] for each in device["notes"]] == ["=card replaced\x1b", "back in service"]
    assert "note: =card replaced\\x1b" in history() and "back in service" in history("--csv")
    assert dispatch(["history", *map(str, tmp_path.iterdir())]) == 0
    for device, text in (("S2", "no such card"), ("S1", " "), ("S1", "x" * 1001)):
        with pytest.raises(UsageError, match="--note"):
            history("--note", device, text)
