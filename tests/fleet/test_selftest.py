import json
from xml.etree import ElementTree

import pytest


@pytest.mark.slow
@pytest.mark.extended
def test_the_selftest_places_and_blames_each_planted_fault(command_here, tmp_path):
    run = command_here("selftest", "--json", "--device", "cpu", "--junit", tmp_path / "junit.xml")
    trials = {trial["name"]: trial["found"] for trial in json.loads(run.stdout)["trials"]}
    assert run.code == 0 and trials["healthy"] == "match"
    assert [case.get("name") for case in ElementTree.parse(tmp_path / "junit.xml").iter("testcase")] == list(trials)
    assert trials["bad-reference"].endswith("blames the reference's rank 1") and "blames" not in trials["repeatable"]
    assert trials["always-wrong"] == "faulty in aten.silu.default, blames the suspect's rank 1, with a reproducer"
    assert trials["both-sides"] == "diverged in aten.silu.default"
