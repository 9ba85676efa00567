"""`OCP_SPEC` may name the json_spec/output folder of the specification's repository, to check against its schema."""

import json
import os
from pathlib import Path

import jsonschema
import pytest
from referencing import Registry, Resource

from pairing.config.job import Job
from pairing.report.ocp import ocp_output
from pairing.store.events import Ended
from pairing.store.state import RunState
from tests.support.events import attempts, handshake, mismatch, step
from tests.support.sweeps import Swept, convicting

FAULT = [mismatch(1), *attempts(1, "aa", "ba"), step(1), Ended()]
(SWEPT := Swept({"a": "oxx", "b": "ooo", "c": "ooo"})).pair(convicting("a", steady_in=2))
RUNS = {
    "match": ([*handshake(), step(1), Ended()], "COMPLETE PASS", ["PASS", "PASS"], None),
    "faulty": ([*handshake(), *FAULT], "COMPLETE FAIL", ["FAIL", "UNKNOWN"], "GPU-flagged-1"),
    "diverged": ([*handshake(), mismatch(1), step(1), Ended()], "COMPLETE FAIL", ["UNKNOWN"] * 2, None),
    "killed": ([*handshake(), step(1)], "ERROR NOT_APPLICABLE", ["UNKNOWN"] * 2, None),
    "nobody joined": (handshake()[:1], "ERROR NOT_APPLICABLE", ["UNKNOWN"] * 2, None),
    "drill": (
        [*handshake(Job(tp=2, inject=["site=x"])), *FAULT],
        "SKIP NOT_APPLICABLE",
        ["UNKNOWN"] * 2,
        "GPU-flagged-1",
    ),
    "sweep": (SWEPT.events, "COMPLETE FAIL", ["FAIL", "PASS", "PASS"], "GPU-a"),
}


def artifacts(events):
    return list(map(json.loads, ocp_output(RunState.of(events)).splitlines()))


@pytest.mark.parametrize(("events", "ending", "diagnoses", "device"), RUNS.values(), ids=RUNS)
def test_only_a_real_conviction_fails_a_device_and_only_a_match_passes(events, ending, diagnoses, device):
    version, start, *between, end = lines = artifacts(events)
    assert version["schemaVersion"] == {"major": 2, "minor": 0}
    assert [each["sequenceNumber"] for each in lines] == list(range(len(lines)))
    assert "{status} {result}".format(**end["testRunArtifact"]["testRunEnd"]) == ending
    found = list(filter(None, (each.get("testStepArtifact", {}).get("diagnosis") for each in between)))
    names = {
        each["hardwareInfoId"]: each["name"]
        for each in start["testRunArtifact"]["testRunStart"]["dutInfo"]["hardwareInfos"]
    }
    assert [each["type"] for each in found] == diagnoses
    assert [names[each["hardwareInfoId"]].split(",")[0] for each in found if "hardwareInfoId" in each] == [
        device
    ] * bool(device)


@pytest.mark.skipif("OCP_SPEC" not in os.environ, reason="the specification is not part of this project")
def test_every_line_fits_the_specifications_schema():
    schemas = {path.name: json.loads(path.read_text()) for path in Path(os.environ["OCP_SPEC"]).glob("*.json")}
    registry = [Resource.from_contents(each) for each in schemas.values()] @ Registry()
    validator = jsonschema.Draft202012Validator(schemas["root.json"], registry=registry)
    for line in (line for events, *_ in RUNS.values() for line in artifacts(events)):
        validator.validate(line)
    assert not validator.is_valid(line | {"testRunArtifact": {"testRunEnd": {"status": "FINE", "result": "PASS"}}})
